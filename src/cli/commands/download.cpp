// shardlm download: fetches a model without loading it.
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/console.h"
#include "formats/json/json_file.h"
#include "launch/output.h"
#include "runtime/model.h"

namespace shardlm {
namespace {

class DownloadCommand final : public Command {
 public:
  Usage usage() const override {
    return {"download", "Fetch a model into the Hugging Face cache, and print its folder",
            "shardlm download HuggingFaceTB/SmolLM2-135M-Instruct"};
  }

  void add_flags(Flags& flags) override {
    flags.add_text({"MODEL", "M", "The same as --model"}, model_);
    add_model_flag(flags, model_);
    add_json_flag(flags, json_);
  }

  void run(Launcher& /*launcher*/) override {
    const std::string folder =
        model_folder(model_, console(), ModelFiles::all, vet_model_or_assistant).string();
    const Json result{{"model", model_}, {"folder", folder}};
    const std::string json = result.dump(-1, ' ', false, Json::error_handler_t::replace);
    print_output((json_ ? json : folder) + "\n");
  }

 private:
  std::string model_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> download_command() {
  return std::make_unique<DownloadCommand>();
}

}  // namespace shardlm
