// --output, --resume and --overwrite: where a training run goes, and what it may replace there.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "cli/flags.h"
#include "cli/folder_lock.h"
#include "train/settings.h"

namespace shardlm {

struct TrainOutput {
  std::optional<std::filesystem::path> folder;
  bool resume = false;
  bool overwrite = false;

  void add_to(Flags& flags);

  // Throws InputError unless the flags name a folder, and agree.
  void check_flags() const;

  // Creates and locks the folder, and changes nothing in it. Throws InputError if the run would
  // replace something unasked, or one of its own inputs.
  std::unique_ptr<FolderLock> claim(
      const std::filesystem::path& model_folder, const TrainSettings& settings,
      const std::optional<std::filesystem::path>& deepspeed_file) const;
};

}  // namespace shardlm
