// shardlm export: saves a model as a GGUF file.
#include "base/error.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "runtime/gguf_export.h"

namespace shardlm {
namespace {

class ExportCommand final : public Command {
 public:
  Usage usage() const override {
    return {"export", "Save a model as a GGUF file, for llama.cpp and Ollama",
            "shardlm export --adapter tuned --output tuned.gguf --type q8_0"};
  }

  void add_flags(Flags& flags) override {
    using enum GgufFileType;
    add_model_flags(flags, model_, {"--weights", "--weight-cache", "--kv"});
    flags.add_text({"--output", "FILE.gguf", "The file to write"}, output_);
    flags.add_choice({"--type", "f32|f16|bf16|q8_0|q4_k_m",
                      "Of the weights (default: bf16 for a bf16 model with no adapter, else f16)"},
                     type_, std::vector{f32, f16, bf16, q8_0, q4_k_m});
    flags.add_switch("--overwrite", "Replace that file", overwrite_);
  }

  void run(Launcher& launcher) override {
    if (!launcher.is_first_process()) return;
    if (output_.empty()) throw InputError("--output is needed: a file whose name ends in .gguf");
    export_gguf(model_, type_, output_, overwrite_, console());
  }

 private:
  ModelSettings model_;
  std::optional<GgufFileType> type_;
  std::string output_;
  bool overwrite_ = false;
};

}  // namespace

std::unique_ptr<Command> export_command() {
  return std::make_unique<ExportCommand>();
}

}  // namespace shardlm
