// shardlm merge: adds a LoRA adapter to its model's weights, and saves them as a whole model.
#include <chrono>
#include <filesystem>
#include <system_error>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/folder_lock.h"
#include "cli/model_flags.h"
#include "cli/output.h"
#include "model/export.h"

namespace shardlm {
namespace {

class MergeCommand final : public Command {
 public:
  Usage usage() const override {
    return {"merge", "Save a model and a LoRA adapter as one whole model",
            "shardlm merge --model openai-community/gpt2 --adapter tuned --output merged"};
  }

  void add_flags(Flags& flags) override {
    model_.add_to(flags);
    model_.add_adapter_to(flags);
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
    const OpenedModel model = model_.open();
    model.note_skipped_parts();
    export_model({.base_folder = model.folder,
                  .base_name = model_.model,
                  .chat_template = model.chat_template,
                  .output = output_,
                  .keeps_f32_vectors = model.spec.stored_dtype != DType::f32},
                 model.spec, *model.parameters, activation_dtype(model.format));
    print_log(fmt::format("Saved the merged model in {}, as {}\n", output_, name_of(model.format)));
  }

 private:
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
