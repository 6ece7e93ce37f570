// What rank 0 asks of the other ranks, and how that travels: in one short message where it can.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "comm/communicator.h"
#include "infer/cache/piece_transfer.h"
#include "infer/step/step_plan.h"

namespace shardlm {

struct StepMessage {
  enum class Kind : int32_t {
    // There is no more to do for now.
    release,
    // Run `plan`, on `residual` after the first stage.
    step,
    // Turn `residual`, which has been through every layer, into the rows of logits from
    // `plan.first_logit_row` on.
    head,
    // Run `plan` on the prediction head.
    draft,
    // Help with LogitSummary::make(count, requested_ids).
    summary,
    // Take part in `piece_copy`. It passes every stage, and does not come back.
    copy,
  };

  Kind kind = Kind::release;
  StepPlan plan;
  std::vector<float> residual;
  int32_t count = 0;
  std::vector<int32_t> requested_ids;
  PieceCopy piece_copy;

  // Keeps the vectors' memory.
  void reset(Kind new_kind) {
    kind = new_kind;
    plan.clear();
    residual.clear();
    requested_ids.clear();
  }
};

class StepBroadcast {
 public:
  // From the first of `ranks`, which may take any time to have one.
  void share(Communicator& ranks, StepMessage& message);

  void send(Communicator& ranks, const StepMessage& message, int target);
  void send_when_ready(Communicator& ranks, const StepMessage& message, int target);
  void receive(Communicator& ranks, StepMessage& message, int source);
  void receive_when_ready(Communicator& ranks, StepMessage& message, int source);

 private:
  void pack(const StepMessage& message);
  void unpack(StepMessage& message) const;
  // The part of fixed size, which tells the size of the rest.
  std::span<std::byte> start();
  std::span<std::byte> rest();
  void receive_rest(Communicator& ranks, StepMessage& message, int source);

  std::vector<std::byte> bytes_;
};

}  // namespace shardlm
