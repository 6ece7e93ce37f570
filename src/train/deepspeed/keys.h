// The keys of a DeepSpeed file that set nothing here: those that may be ignored, and those that
// must be off.
#pragma once

#include <string>
#include <vector>

#include "train/deepspeed/section.h"

namespace shardlm {

// Returns the names of those that are there.
std::vector<std::string> skip_offloads(DeepSpeedSection& zero);

// Each adds to `skipped` what it ignores, and refuses whatever else is left in the section.
void finish_zero_section(DeepSpeedSection& zero, std::vector<std::string>& skipped);
void finish_root_section(DeepSpeedSection& root, std::vector<std::string>& skipped);

}  // namespace shardlm
