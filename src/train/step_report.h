// What one update did, over all ranks.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace shardlm {

struct StepReport {
  // From 1.
  int64_t step = 0;
  int64_t total_steps = 0;
  // The passes over the data so far.
  double epoch = 0;
  // The mean over the update's targets, before the update.
  double loss = 0;
  // Before clipping.
  double grad_norm = 0;
  double learning_rate = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  // Without evaluation and saving.
  double seconds = 0;
  // The time that a rank could not compute because it communicated or waited, as a mean over ranks.
  double communication_seconds = 0;
  std::vector<int64_t> peak_resident_bytes;
  // After the update.
  std::optional<double> eval_loss;
};

}  // namespace shardlm
