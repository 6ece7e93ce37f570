// The folder in which a study's results gather, from any number of jobs at once.
#pragma once

#include <filesystem>

#include "measure/scaling/results.h"
#include "runtime/console.h"

namespace shardlm {

// `path` is a study's folder, or its results.json. Throws InputError.
ScalingResults read_study(const std::filesystem::path& path);

// Merges `more` into the folder's results, or with `overwrite` replaces them, and writes the
// reports anew. Returns all that the folder then has.
ScalingResults update_study(const std::filesystem::path& folder, const ScalingResults& more,
                            bool overwrite, const Console& console);

// Whether the folder has any of the files that a study writes.
bool holds_a_report(const std::filesystem::path& folder);

std::filesystem::path report_in(const std::filesystem::path& folder);

}  // namespace shardlm
