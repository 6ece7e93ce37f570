// One step of a network that drafts inside the decoder, from its hidden states and on its pages.
#pragma once

#include <map>

#include "infer/speculate/draft_network.h"

namespace shardlm {

class DraftStep {
 public:
  explicit DraftStep(TpDecoder& decoder) : decoder_(decoder) {}

  // Returns each sequence's row of the last step's logits, which is also that of its hidden state.
  std::map<SequenceId, int64_t> begin();
  // Returns false if the sequence has no page for them.
  bool add_run(const Sequence& sequence, int64_t position, std::span<const int32_t> tokens,
               int64_t hidden_row);
  // These two are for the last run.
  void add_window(const HeldWindow& held);
  void predict_last(SequenceId id);
  DraftNetwork::Answer run(std::span<const DraftQuery> queries, int64_t candidates);

 private:
  TpDecoder& decoder_;
  StepPlan plan_;
  std::map<SequenceId, int64_t> rows_;
};

}  // namespace shardlm
