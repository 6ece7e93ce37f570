// When a run evaluates, and what its eval losses are of.
#pragma once

#include <cstdint>
#include <string>

#include "train/data/corpus.h"

namespace shardlm {

// In steps; 0 is only at the end. `evaluation` may be null.
int64_t choose_eval_every(const TrainSettings& settings, const RunSummary& training,
                          const Corpus* evaluation, int64_t steps_per_epoch, int64_t total_steps);

// Equal for two runs on one data set if their eval losses can be compared. Empty for null.
std::string describe_evaluation(const Corpus* evaluation, const TrainSettings& settings);

}  // namespace shardlm
