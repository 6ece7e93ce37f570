// A dilated convolution in inference, and what it remembers of each sequence. Only CPUs have it.
#pragma once

#include "device/ops/delta_rule.h"

namespace shardlm {

// A slot has the inputs that the next token reaches back to, oldest first, and then those of
// tentative tokens.
struct HistoryShape {
  int64_t channels = 0;
  int64_t taps = 1;
  int64_t dilation = 1;

  constexpr int64_t reach() const { return (taps - 1) * dilation; }
  constexpr int64_t slot_bytes() const {
    return round_up(4 * (reach() + max_tentative_tokens) * channels, 256);
  }
};

// As with StateSlots.
struct HistorySlots {
  HistoryShape shape;
  std::byte* data = nullptr;
};

// What Convolve computes, for runs that go on from their slots.
struct ConvolveRuns {
  static constexpr const char* name = "dilated convolution";
  Tensor input;    // [tokens, channels]
  Tensor filters;  // [taps, channels], the last row for the token itself
  Activation activation = Activation::none;
  // These two are as in DeltaRule.
  Tensor runs;
  Tensor state_runs;
  HistorySlots history;
  Tensor output;  // apart from the input
};

}  // namespace shardlm
