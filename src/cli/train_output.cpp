#include "cli/train_output.h"

#include <algorithm>

#include "base/error.h"
#include "cli/train_flags.h"
#include "model/export/export.h"
#include "train/checkpoint/checkpoint.h"
#include "train/log/run_log.h"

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

// Whether a run in `folder` may write or delete the file, under this name or through a link.
bool is_at_risk(const fs::path& file, const fs::path& folder) {
  std::error_code missing;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, missing)) {
    const std::string name = entry.path().filename();
    if ((name == metrics_name || is_export_file(name)) && is_same(file, entry.path())) return true;
  }
  const fs::path real = fs::canonical(file, missing);
  return is_same(real.parent_path().parent_path(), folder / "checkpoints") ||
         (is_same(real.parent_path(), folder / "tensorboard") && real.extension() == ".shardlm");
}

// A run that has no checkpoint yet has written only its metrics, so all else is someone's own.
void check_holds_no_result(const fs::path& folder) {
  const auto is_weights = [](const fs::directory_entry& entry) {
    return entry.path().extension() == ".safetensors";
  };
  if (std::ranges::any_of(fs::directory_iterator(folder), is_weights)) {
    throw InputError(
        "--resume: {} has a model but no checkpoint. Give it as --model to train it further, or "
        "use --overwrite to replace it",
        folder.string());
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (is_export_file(name) || (name == metrics_name && !holds_only_metrics(entry.path()))) {
      throw InputError(
          "--resume: {} has no checkpoint, and a new run would replace its {}. Move that file, "
          "pick another folder, or use --overwrite",
          folder.string(), name);
    }
  }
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

std::unique_ptr<FolderLock> TrainOutput::claim(
    const fs::path& model_folder, const TrainSettings& settings,
    const std::optional<fs::path>& deepspeed_file) const {
  check_export_folder(model_folder, *folder);
  const auto protect = [&](std::string_view flag, const std::optional<fs::path>& file) {
    if (!file || !is_at_risk(*file, *folder)) return;
    throw InputError("{} {} is a file that a run in --output replaces. Move it elsewhere first",
                     flag, file->string());
  };
  for (const fs::path& file : settings.data) {
    protect("--data", file);
  }
  for (const fs::path& file : settings.eval_data) {
    protect("--eval-data", file);
  }
  protect("--chat-template", settings.rows.chat_template);
  protect("--deepspeed", deepspeed_file);

  auto lock = std::make_unique<FolderLock>(*folder, lock_patience);
  if (!resume && !overwrite && !lock->is_folder_empty()) {
    throw InputError(
        "--output {} is not empty. Add --resume to continue the run there or --overwrite to "
        "replace it, or pick another folder",
        folder->string());
  }
  if (resume && !has_checkpoint(*folder)) check_holds_no_result(*folder);
  return lock;
}

}  // namespace shardlm
