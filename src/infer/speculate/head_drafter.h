// Drafts with the model's own prediction head, on the ranks of the first stage.
//
// The head's keys and values share the model's pages. Its position p has the hidden state at p and
// the token at p + 1. A step's hidden states last only until the next, so the head reads every
// step.
#pragma once

#include <map>

#include "infer/speculate/draft_step.h"

namespace shardlm {

class HeadDrafter final : public DraftNetwork {
 public:
  explicit HeadDrafter(TpDecoder& decoder) : decoder_(decoder), step_(decoder) {}

  Answer start(const StepRecord& step, std::span<const DraftQuery> queries,
               int64_t candidates) override;
  Answer extend(std::span<const DraftQuery> queries, int64_t candidates) override;
  void forget(SequenceId sequence) override;

 private:
  // Null if it has gone.
  const Sequence* find(SequenceId id) const;

  TpDecoder& decoder_;
  DraftStep step_;
  // Those that have just ended. Their pages stay in the cache, so the head has yet to fill them.
  std::map<SequenceId, Sequence> ended_;
};

}  // namespace shardlm
