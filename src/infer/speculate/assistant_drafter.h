// Drafts with Gemma 4's assistant, on all the ranks of a model in one stage.
//
// It stores nothing. Each of a draft's tokens sees the cache as it is before the sequence's last
// token, and has that token's position.
#pragma once

#include "infer/speculate/draft_step.h"

namespace shardlm {

class AssistantDrafter final : public DraftNetwork {
 public:
  explicit AssistantDrafter(TpDecoder& decoder) : decoder_(decoder), step_(decoder) {}

  Answer start(const StepRecord& step, std::span<const DraftQuery> queries,
               int64_t candidates) override;
  Answer extend(std::span<const DraftQuery> queries, int64_t candidates) override;
  void forget(SequenceId /*sequence*/) override {}

 private:
  // Does nothing if the sequence has let go of a page that the assistant would see.
  void add_run(SequenceId id, int32_t token, int64_t hidden_row);

  TpDecoder& decoder_;
  DraftStep step_;
};

}  // namespace shardlm
