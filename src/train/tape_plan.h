// How large a micro-batch may be, and how much memory its tape then takes.
#pragma once

#include "model/tape/tape.h"
#include "train/data/batches.h"
#include "train/settings.h"
#include "train/sharding/flat_layout.h"

namespace shardlm {

struct TapePlan {
  MicroBatchLimits limits;
  // Without a loss scale.
  TapeSettings tape;
  bool recompute = false;
  // Enough for any micro-batch within the limits, to train or to evaluate.
  int64_t bytes = 0;
};

// For a rank that takes that part of each batch. No example is longer than `longest_example`.
TapePlan plan_tape(const ModelSpec& spec, const FlatLayout& layout, const TrainSettings& settings,
                   double part_of_batch, int64_t longest_example, bool on_host,
                   bool has_pairs = false);

}  // namespace shardlm
