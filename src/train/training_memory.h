// How much memory each rank needs to train.
#pragma once

#include <span>

#include "base/memory.h"
#include "train/sharding/shard_layout.h"
#include "train/tape_plan.h"

namespace shardlm {

struct TrainingMemory {
  // What the products read, and the master weights.
  int64_t weight_bytes = 0;
  int64_t gradient_bytes = 0;
  int64_t optimizer_bytes = 0;
  int64_t activation_bytes = 0;
  // An allowance for the program, the tokenizer and the kernels' scratch.
  int64_t other_bytes = 0;

  int64_t total_bytes() const {
    return weight_bytes + gradient_bytes + optimizer_bytes + activation_bytes + other_bytes;
  }
};

struct TrainingDemand {
  const FlatLayout& layout;
  const TrainSettings& settings;
  const TapePlan& tape;
  const std::vector<double>& shares;
  bool on_host = true;
  // As in ShardSettings.
  bool keeps_start = false;
};

ShardSettings shard_settings(const TrainingDemand& demand, int rank);

TrainingMemory plan_training_memory(const TrainingDemand& demand, int rank);

// Throws an InputError that says what would help, unless `ranks` together fit the budget.
void check_training_fits(const TrainingDemand& demand, std::span<const int> ranks,
                         const MemoryBudget& budget);

}  // namespace shardlm
