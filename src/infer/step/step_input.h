// A StepPlan as the index tensors that kernels read, sent to the device in one copy.
#pragma once

#include <span>
#include <vector>

#include "device/device.h"
#include "infer/step/step_plan.h"

namespace shardlm {

struct StepTensors {
  Tensor ids;
  Tensor positions;
  Tensor predicting;
  Batch batch;
  // For local layers. Its runs' pages are listed only from the first that each one sees.
  Batch local_batch;
  // As in DeltaRule.
  Tensor state_runs;
  Tensor hidden_rows;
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
  // Of runs whose pages are in `pages`, which will be `offset` entries into the table on the
  // device.
  Batch add_batch(std::span<const Run> runs, std::span<const int32_t> pages, int64_t offset);

  std::vector<int32_t> staged_;
  int64_t staged_count_ = 0;
  std::vector<Run> local_runs_;
  Buffer memory_;
};

}  // namespace shardlm
