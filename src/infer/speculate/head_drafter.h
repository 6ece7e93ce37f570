// Drafts with the model's own prediction head, on the ranks of the first stage.
//
// The head's keys and values share the model's pages. Its position p has the hidden state at p and
// the token at p + 1. A step's hidden states last only until the next, so the head reads every
// step.
#pragma once

#include <map>

#include "infer/speculate/draft_network.h"

namespace shardlm {

class HeadDrafter final : public DraftNetwork {
 public:
  explicit HeadDrafter(TpDecoder& decoder) : decoder_(decoder) {}

  Answer start(const StepRecord& step, std::span<const DraftQuery> queries,
               int64_t candidates) override;
  Answer extend(std::span<const DraftQuery> queries, int64_t candidates) override;
  void forget(SequenceId sequence) override;

 private:
  // Null if it has gone.
  const Sequence* find(SequenceId id) const;
  // Returns false if the sequence has no page for them.
  bool add_run(SequenceId id, int64_t position, std::span<const int32_t> tokens,
               int64_t hidden_row);
  void predict_last(SequenceId id);
  Answer run(std::span<const DraftQuery> queries, int64_t candidates);

  TpDecoder& decoder_;
  StepPlan plan_;
  // Those that have just ended. Their pages stay in the cache, so the head has yet to fill them.
  std::map<SequenceId, Sequence> ended_;
  // Each sequence's row of the head's last logits, which is also that of its hidden state.
  std::map<SequenceId, int64_t> rows_;
};

}  // namespace shardlm
