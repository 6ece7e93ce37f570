// `train --dry-run`: shows what a run would learn from its data, without loading any weights.
#pragma once

#include <filesystem>

#include "train/settings.h"

namespace shardlm {

// Checks every row, then prints the first few and the totals. JSON has every row's ids and labels.
void print_dry_run(const std::filesystem::path& model_folder, const TrainSettings& settings,
                   bool json);

}  // namespace shardlm
