// A model spread over a job's ranks. Rank 0 holds the sequences and plans each step; every rank
// runs it on its own rows of the weights. Every method that runs a step is collective.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "comm/tensor_link.h"
#include "infer/memory_plan.h"
#include "infer/scheduler.h"
#include "infer/step_input.h"
#include "infer/workspace.h"
#include "model/resident_weights.h"

namespace shardlm {

// A GPU needs longer chunks than a CPU to keep busy.
StepLimits default_step_limits(bool on_host);

struct DecoderSettings {
  WeightFormat format = WeightFormat::f32;
  // Each rank's part of the work.
  std::vector<double> shares{1.0};
  StepLimits limits;
  KvDemand kv;
  // In place of the model's own, which is no shorter.
  std::optional<int64_t> max_context;
  // Consecutive ranks form this many groups, each with a range of the layers.
  int stages = 1;
};

// The logits that await sampling: what each row is for, and the rows.
struct Predictions {
  std::span<const Prediction> rows;
  Tensor logits;
};

class TpDecoder {
 public:
  // Collective. Throws InputError on every rank, before loading, if the model will not fit.
  TpDecoder(Device& device, Communicator& communicator, ModelSpec spec,
            const ParameterSource& parameters, const DecoderSettings& settings);

  // Runs the next step over the sequences' unread tokens. Returns false, on every rank, if there
  // were none. So `while (step())` is all that the other ranks have to do.
  bool step();

  // Runs rank 0's plan in place of the scheduler's.
  bool step(const StepPlan& plan);

  // On the device. A plan says which rows it fills.
  Tensor logits(Range rows) const { return activations_.logits.slice_rows(rows); }

  // Hands over the predictions made since the last call. They are valid until the next step.
  Predictions take_predictions();

  // The phases of generation, as steps.
  void reset_generate_progress();
  void forward_context();
  void forward_generate() { step(); }

  // Waits until every rank has finished its work.
  void sync();

  // The model's context, or less if memory is short.
  int64_t context() const;

  const ModelSpec& spec() const { return spec_; }
  const DecoderSettings& settings() const { return settings_; }
  StepLimits limits() const { return settings_.limits; }
  Scheduler& scheduler() { return scheduler_; }
  Device& device() const { return device_; }
  Queue& queue() const { return *queue_; }
  Communicator& communicator() const { return communicator_; }
  double communication_seconds() const { return link_->seconds_spent(); }

 private:
  void allocate_workspace();
  bool share_and_run_plan();
  void wipe_page(int32_t page);

  Device& device_;
  Communicator& communicator_;
  ModelSpec spec_;
  DecoderSettings settings_;
  std::unique_ptr<Queue> queue_;
  std::unique_ptr<TensorLink> link_;
  int64_t kv_pages_;
  ResidentWeights weights_;
  Buffer activation_memory_;
  Buffer kv_memory_;
  Activations activations_;
  KvCache cache_;
  StepInput input_;
  Scheduler scheduler_;
  StepPlan plan_;
  std::vector<Prediction> predicted_;
  std::vector<Prediction> handed_over_;
};

}  // namespace shardlm
