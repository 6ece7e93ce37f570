// The training job that a study times.
#pragma once

#include <cstdint>

#include "measure/scaling/results.h"
#include "runtime/rank.h"
#include "train/trainer.h"

namespace shardlm {

struct TimedJob {
  // Its steps include the warm-up. With no data, each row is `max_length` arbitrary tokens.
  TrainingJob training;
  ModelSpec spec;
  int64_t warm_up_steps = 0;
  // The batch size counts each rank's rows.
  bool is_weak = false;

  // Results with no cells yet. It checks every row of the data, and throws InputError.
  ScalingResults describe(const ComputeSettings& compute) const;

  // Collective. Only rank 0's result is filled in.
  Measurement measure(StrategyKind strategy, const Rank& rank) const;
};

}  // namespace shardlm
