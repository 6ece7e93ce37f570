// Drafts with a small model of the same vocabulary. It is whole on rank 0, so that no link delays
// it, and reads a sequence only once it is asked about it.
#pragma once

#include <map>
#include <memory>

#include "infer/speculate/draft_network.h"

namespace shardlm {

class DraftModel final : public DraftNetwork {
 public:
  // The settings are for one rank. The target must outlive it.
  DraftModel(TpDecoder& target, ModelSpec spec, const ParameterSource& parameters,
             DecoderSettings settings);

  Answer start(const StepRecord& step, std::span<const DraftQuery> queries,
               int64_t candidates) override;
  Answer extend(std::span<const DraftQuery> queries, int64_t candidates) override;
  void forget(SequenceId sequence) override;

 private:
  bool can_read(std::span<const int32_t> tokens, int64_t length) const;
  void catch_up(SequenceId sequence);
  Answer predict(std::span<const DraftQuery> queries, int64_t candidates);

  const Scheduler& target_;
  std::unique_ptr<Communicator> alone_ = single_communicator();
  TpDecoder decoder_;
  // Its own, by the target's.
  std::map<SequenceId, SequenceId> ids_;
};

}  // namespace shardlm
