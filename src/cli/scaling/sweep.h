// Measures the cells that a study still lacks, and stores each as soon as it is known.
#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "cli/scaling/timed_job.h"

namespace shardlm {

struct Sweep {
  TimedJob timed;
  std::filesystem::path folder;
  bool overwrite = false;
  std::set<StrategyKind> strategies;
  // Under an outside launcher, only its own count.
  std::set<int> rank_counts;
};

// A cell that fails is stored with its error. This throws only if all do.
void sweep(const Sweep& request, JobCommand& command, Launcher& launcher);

// What the command's run_rank() must do and return.
std::string measure_cells(const TimedJob& timed, const std::filesystem::path& folder,
                          const Rank& rank);

}  // namespace shardlm
