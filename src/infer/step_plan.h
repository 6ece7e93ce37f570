// What one step computes, as integers. Rank 0 makes the plan and every rank runs it.
#pragma once

#include <cstdint>
#include <vector>

#include "device/kernels.h"

namespace shardlm {

struct StepLimits {
  // Longer prompts are read in chunks.
  int64_t tokens = 512;
  // Also the most rows of logits that can await sampling.
  int64_t sequences = 64;
};

struct StepPlan {
  std::vector<int32_t> tokens;
  std::vector<Run> runs;
  std::vector<int32_t> pages;
  // The tokens, by their index in the step, whose logits are wanted.
  std::vector<int32_t> predicting;
  // The row of the decoder's logits that the first of those goes to.
  int32_t first_logit_row = 0;
  // To be zeroed before the step.
  std::vector<int32_t> wiped_pages;

  bool empty() const { return tokens.empty(); }

  // Keeps the vectors' memory.
  void clear() {
    tokens.clear();
    runs.clear();
    pages.clear();
    predicting.clear();
    first_logit_row = 0;
    wiped_pages.clear();
  }
};

}  // namespace shardlm
