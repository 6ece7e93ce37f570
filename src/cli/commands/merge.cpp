// shardlm merge: adds a LoRA adapter to its model's weights, and saves them as a whole model.
#include "runtime/merge.h"
#include "base/error.h"
#include "cli/commands.h"
#include "cli/console.h"

namespace shardlm {
namespace {

class MergeCommand final : public Command {
 public:
  Usage usage() const override {
    return {"merge", "Save a model and a LoRA adapter as one whole model",
            "shardlm merge --model openai-community/gpt2 --adapter tuned --output merged"};
  }

  void add_flags(Flags& flags) override {
    add_model_flags(flags, model_, {"--weight-cache", "--kv"});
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
    if (output_.empty()) throw InputError("--output is needed: the folder for the merged model");
    save_merged_model(model_, output_, overwrite_, console());
  }

 private:
  ModelSettings model_;
  std::string output_;
  bool overwrite_ = false;
};

}  // namespace

std::unique_ptr<Command> merge_command() {
  return std::make_unique<MergeCommand>();
}

}  // namespace shardlm
