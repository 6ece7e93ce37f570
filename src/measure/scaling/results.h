// What a scaling study has measured so far, as it is stored and merged.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "train/settings.h"

namespace shardlm {

// Ends a job's "data" where shardlm 0.1 may have read other tokens from the same files.
constexpr std::string_view second_reading_mark = ", reading 2";

struct Measurement {
  // Medians over the timed steps.
  double step_s = 0;
  double tokens_per_s = 0;
  double communication_share = 0;
  std::vector<double> peak_rss_mb;
  std::string processor;
  int hosts = 1;
  // Some threads had no core of their own.
  bool shares_cores = false;
};

// One strategy on one number of ranks. It has a measurement or an error.
struct Cell {
  StrategyKind strategy = StrategyKind::ddp;
  int ranks = 1;
  std::optional<Measurement> measured;
  std::string error;

  std::pair<StrategyKind, int> key() const { return {strategy, ranks}; }
};

using JobEntry = std::pair<std::string, std::string>;

struct ScalingResults {
  // What the user called it, which may differ from one host to the next.
  std::string model;
  // The batch grows with the ranks.
  bool is_weak = false;
  int threads = 1;
  // By name, everything that cells must share to be comparable, the two above included.
  std::vector<JobEntry> job;
  // Of the programs that took the measurements. A later one may add to a study.
  std::set<std::string> versions;
  // In the order of their keys.
  std::vector<Cell> cells;

  const Cell* find(const Cell& cell) const;
  bool has_measurements() const;
  std::string listed_versions() const;
};

std::string store_results(const ScalingResults& results);
// Throws InputError, which starts with `where`.
ScalingResults load_results(std::string_view text, std::string_view where);

// Adds the cells of `more`, but never replaces a measurement. Throws InputError, which starts with
// `where`, if `results` has measurements of another job.
void merge_results(ScalingResults& results, const ScalingResults& more, std::string_view where);

}  // namespace shardlm
