#include "cli/train_output.h"

#include <algorithm>

#include "base/error.h"
#include "cli/train_flags.h"
#include "model/export.h"
#include "train/checkpoint.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// A run that was just killed may take a moment to let go.
constexpr auto lock_patience = 1s;

bool is_same(const fs::path& left, const fs::path& right) {
  std::error_code missing;
  return fs::equivalent(left, right, missing);
}

bool holds_a_model(const fs::path& folder) {
  return std::ranges::any_of(fs::directory_iterator(folder), [](const fs::directory_entry& entry) {
    const fs::path name = entry.path().filename();
    return name.extension() == ".safetensors" || name == "config.json" || name == "tokenizer.json";
  });
}

}  // namespace

void TrainOutput::add_to(Flags& flags) {
  flags.add({"--output", "DIR", "The folder for the result, the checkpoint and the metrics"},
            path_setter(folder));
  flags.add_switch("--resume", "Continue from the checkpoint in --output", resume);
  flags.add_switch("--overwrite", "Replace an earlier run in --output", overwrite);
}

void TrainOutput::check_flags() const {
  if (!folder) throw InputError("--output is missing: name a folder for the result");
  if (resume && overwrite) throw InputError("give only one of --resume and --overwrite");
}

std::unique_ptr<FolderLock> TrainOutput::claim(const fs::path& model_folder,
                                               const TrainSettings& settings) const {
  check_export_folder(model_folder, *folder);
  const std::optional<fs::path>& chat_template = settings.rows.chat_template;
  if (overwrite && chat_template &&
      (is_same(*chat_template, *folder / "chat_template.jinja") ||
       is_same(*chat_template, *folder / "tokenizer_config.json"))) {
    throw InputError("--overwrite would remove --chat-template {}. Copy it elsewhere first",
                     chat_template->string());
  }

  auto lock = std::make_unique<FolderLock>(*folder, lock_patience);
  if (!resume && !overwrite && !lock->is_folder_empty()) {
    throw InputError(
        "--output {} is not empty. Add --resume to continue the run there or --overwrite to "
        "replace it, or pick another folder",
        folder->string());
  }
  if (resume && holds_a_model(*folder) && !find_checkpoint(*folder)) {
    throw InputError(
        "--resume: {} has a model but no checkpoint. Give it as --model to train it further, or "
        "use --overwrite to replace it",
        folder->string());
  }
  return lock;
}

void TrainOutput::clear() const {
  if (!overwrite) return;
  // In this order, an interruption leaves nothing that --resume would take for the new run.
  remove_checkpoints(*folder);
  remove_export(*folder);
}

}  // namespace shardlm
