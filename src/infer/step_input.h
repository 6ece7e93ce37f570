// A StepPlan as the index tensors that kernels read, sent to the device in one copy.
#pragma once

#include <vector>

#include "device/device.h"
#include "infer/step_plan.h"

namespace shardlm {

struct StepTensors {
  Tensor ids;
  Tensor positions;
  Tensor predicting;
  Batch batch;
  // As in DeltaRule.
  Tensor state_runs;
  int64_t first_logit_row = 0;
};

class StepInput {
 public:
  StepInput(Device& device, StepLimits limits, int64_t context);

  // The tensors' addresses depend only on the counts of tokens, runs and predictions, as
  // Queue::replay needs.
  StepTensors upload(Queue& queue, const StepPlan& plan);

 private:
  template <class Fill>
  Tensor add(int64_t rows, int64_t columns, const Fill& fill);

  std::vector<int32_t> staged_;
  int64_t staged_count_ = 0;
  Buffer memory_;
};

}  // namespace shardlm
