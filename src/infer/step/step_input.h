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
  // The positions and the two batches of the tokens that predict, as if they were the whole step.
  Tensor predicting_positions;
  Batch predicting_batch;
  Batch predicting_local_batch;
  // The plan's own, which only the host reads.
  std::span<const int32_t> earlier_ids;
  std::span<const AdapterRows> adapters;
};

class StepInput {
 public:
  // It lists the runs of the tokens that predict only for a model whose last layers attend from
  // those alone.
  StepInput(Device& device, StepLimits limits, int64_t context, bool lists_predicting = false);

  // The tensors' addresses depend only on the counts of tokens, runs and predictions, as
  // Queue::replay needs.
  // Ropes take each token as `rope_lead` positions further on.
  StepTensors upload(Queue& queue, const StepPlan& plan, int32_t rope_lead = 0);

 private:
  template <class Fill>
  Tensor add(int64_t rows, int64_t columns, const Fill& fill);
  // Of runs whose pages are in `pages`, which will be `offset` entries into the table on the
  // device.
  Batch add_batch(std::span<const Run> runs, std::span<const int32_t> pages, int64_t offset);
  Tensor add_positions(std::span<const Run> runs, int32_t lead);
  // Of the plan's runs, which are given with the pages of one kind.
  Batch add_predicting(std::span<const Run> runs, std::span<const int32_t> predicting);

  bool lists_predicting_;
  std::vector<int32_t> staged_;
  int64_t staged_count_ = 0;
  std::vector<Run> local_runs_;
  std::vector<Run> predicting_runs_;
  Buffer memory_;
};

}  // namespace shardlm
