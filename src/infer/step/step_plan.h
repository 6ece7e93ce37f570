// What one step computes, as integers. Rank 0 makes the plan and every rank runs it.
#pragma once

#include <cstdint>
#include <vector>

#include "device/kernels.h"

namespace shardlm {

struct StepLimits {
  // Longer prompts are read in chunks.
  int64_t tokens = 512;
  int64_t sequences = 64;
  // Rows of logits beside one for each sequence, so that drafts have room.
  int64_t spare_rows = 0;

  // The most that can await sampling.
  int64_t logit_rows() const { return sequences + spare_rows; }
};

// A step's tokens that run with one adapter, which are consecutive.
struct AdapterRows {
  int64_t adapter = 0;
  Range tokens;
  // Among those that predict.
  Range predicting;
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
  // With local layers: of each run's pages there, only those that it sees. Its page number n is
  // window_pages[its origin + n].
  std::vector<int32_t> window_pages;
  std::vector<int32_t> window_origins;
  // With recurrent layers: one for each run.
  std::vector<StateRun> state_runs;
  // With n-gram embeddings: for each run in turn, the ids before it that they hash.
  std::vector<int32_t> earlier_ids;
  // Empty if all the runs have adapter 0.
  std::vector<AdapterRows> adapters;
  // How many of the tokens are drafts.
  int32_t drafts = 0;
  // Only in a step of the prediction head: for each token, the row of the last step's hidden states
  // that comes before it.
  std::vector<int32_t> hidden_rows;

  bool empty() const { return tokens.empty(); }
  bool reads_prompt() const { return std::ssize(tokens) > std::ssize(runs) + drafts; }

  // Keeps the vectors' memory.
  void clear() {
    tokens.clear();
    runs.clear();
    pages.clear();
    predicting.clear();
    first_logit_row = 0;
    wiped_pages.clear();
    window_pages.clear();
    window_origins.clear();
    state_runs.clear();
    earlier_ids.clear();
    adapters.clear();
    drafts = 0;
    hidden_rows.clear();
  }
};

}  // namespace shardlm
