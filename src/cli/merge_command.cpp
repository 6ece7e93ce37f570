// shardlm merge: adds a LoRA adapter to its model's weights, and saves them as a whole model.
#include <chrono>
#include <filesystem>
#include <optional>
#include <system_error>
#include <utility>
#include <vector>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/folder_lock.h"
#include "cli/model_flags.h"
#include "launch/output.h"
#include "model/adapters/adapter.h"
#include "model/export/export.h"
#include "model/export/stochastic_rounding.h"
#include "text/tokenizer/end_tokens.h"

namespace shardlm {
namespace {

// Other programs stop only at the ids that the config lists.
std::vector<int32_t> eos_ids_if_more(const TextFiles& text) {
  std::optional<Tokenizer> tokenizer;
  if (has_tokenizer(text.tokenizer_folder)) tokenizer = text.open_tokenizer();
  std::vector<int32_t> ids = read_reply_defaults(text, tokenizer).eos_ids;
  if (ids == read_generation_config(text.generation_folder).eos_ids) ids.clear();
  return ids;
}

class MergeCommand final : public Command {
 public:
  Usage usage() const override {
    return {"merge", "Save a model and a LoRA adapter as one whole model",
            "shardlm merge --model openai-community/gpt2 --adapter tuned --output merged"};
  }

  void add_flags(Flags& flags) override {
    model_.add_to(flags);
    model_.add_adapter_to(flags);
    flags.replace_help({"--weights", "f32|bf16", "Type of the saved weights (default: f32)"});
    flags.add_text({"--output", "DIR", "The folder for the merged model"}, output_);
    flags.add_switch("--overwrite", "Replace a model that --output holds", overwrite_);
  }

  void run(Launcher& launcher) override {
    if (!launcher.is_first_process()) return;
    if (!model_.adapter) throw InputError("--adapter is needed: the folder of a LoRA adapter");
    if (model_.weights && is_quantized(*model_.weights)) {
      throw InputError("--weights {}: a model is saved as f32 or bf16, and quantized as it loads",
                       name_of(*model_.weights));
    }
    check_output();
    const FolderLock lock(output_, std::chrono::seconds(1));
    if (!overwrite_ && !lock.is_folder_empty()) {
      throw InputError("--output: {} is not empty; name another folder, or add --overwrite",
                       output_);
    }
    const OpenedModel model = model_.find();
    check_export_folder(model.folder, output_);
    // A small change to a weight fits no narrower type.
    const DType dtype = activation_dtype(model_.weights.value_or(WeightFormat::f32));
    auto merged =
        merge_adapter(open_checkpoint(model.folder, model.spec), model.spec, *model_.adapter);
    if (dtype == DType::bf16 &&
        (model.spec.stored_dtype != DType::f32 || needs_stochastic_rounding(model.folder))) {
      merged = rounded_stochastically(std::move(merged));
    }
    model.note_skipped_parts();
    export_model(export_settings(model), model.spec, *merged, dtype);
    print_log(fmt::format("Saved the merged model in {}, as {}\n", output_, name_of(dtype)));
  }

 private:
  ExportSettings export_settings(const OpenedModel& model) const {
    const TextFiles& text = model.text;
    const bool has_models_settings = text.settings_folder == model.folder;
    return {.base_folder = model.folder,
            .base_name = model.name,
            .chat_template = has_models_settings ? text.chat_template : text.find_template(),
            .output = output_,
            .keeps_f32_vectors = model.spec.stored_dtype != DType::f32,
            .tokenizer_folder = text.tokenizer_folder,
            .settings_folder = text.settings_folder,
            .generation_folder = text.generation_folder,
            .eos_ids = eos_ids_if_more(text)};
  }

  void check_output() const {
    if (output_.empty()) throw InputError("--output is needed: the folder for the merged model");
    check_export_folder(model_.model, output_);
    check_export_folder(*model_.adapter, output_);
    const std::filesystem::path folder = output_;
    std::error_code ignored;
    if (!exists(folder, ignored)) return;
    if (!is_directory(folder, ignored)) throw InputError("--output: {} is not a folder", output_);
  }

  ModelFlags model_;
  std::string output_;
  bool overwrite_ = false;
};

}  // namespace

std::unique_ptr<Command> merge_command() {
  return std::make_unique<MergeCommand>();
}

}  // namespace shardlm
