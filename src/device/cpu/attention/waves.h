// Sparse attention takes a step's tokens a few at a time, which bounds the scratch memory of their
// scores and partial results.
#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "device/ops/attention.h"

namespace shardlm {

constexpr int64_t wave_tokens = 32;

// Calls `visit(wave)` with a run of one token for each from `first_position` on, in token order.
template <class Visit>
void for_each_wave(const Batch& batch, int64_t first_position, const Visit& visit) {
  std::array<Run, wave_tokens> wave;
  size_t count = 0;
  for (int64_t index = 0; index < batch.runs.rows; ++index) {
    const Run& run = *batch.runs.row<Run>(index);
    const int64_t skipped = std::clamp<int64_t>(first_position - run.position, 0, run.tokens);
    for (auto offset = static_cast<int32_t>(skipped); offset < run.tokens; ++offset) {
      wave[count++] = {run.first_token + offset, 1, run.position + offset, run.first_page};
      if (count < wave.size()) continue;
      visit(std::span<Run>(wave));
      count = 0;
    }
  }
  if (count > 0) visit(std::span(wave).first(count));
}

}  // namespace shardlm
