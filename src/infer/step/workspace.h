// The device memory for one step's activations. It is laid out once, so the token loop allocates
// nothing.
#pragma once

#include <vector>

#include "comm/tensor_link.h"
#include "infer/step/step_plan.h"
#include "model/weights/weight_layout.h"

namespace shardlm {

// The most that any layer takes.
struct Footprint {
  int64_t scratch_bytes = 0;
  // The elements of a matrix's input.
  int64_t largest_operand = 0;
};

// Each tensor is as large as any step needs.
struct Activations {
  // These two have ModelSpec::carried_columns().
  Tensor residual;
  Tensor predicting;
  Tensor logits;
  // For a drafter: what the last step's final norm gave. A model that embeds has those rows here in
  // place of logits.
  Tensor hidden;
  // One for each of the model's ropes.
  std::vector<Tensor> frequencies;
  std::vector<Tensor> rotations;
  // For what a mixer or an MLP needs only while it runs.
  std::byte* scratch = nullptr;
  DType operand_dtype = DType::f32;
  Footprint footprint;
  int64_t bytes = 0;
};

// As with lay_out_weights, null `memory` gives shapes and sizes alone.
Activations lay_out_activations(const ModelSpec& spec, const WeightLayout& weights,
                                StepLimits limits, std::byte* memory = nullptr);

// Takes a step of that size through a rank's layers, with tensors that point nowhere. So no kind of
// layer has to say what memory or time it needs.
Footprint rehearse_layers(const ModelSpec& spec, const WeightLayout& weights, StepLimits size,
                          Queue& queue, TensorLink& link);

class IdleLink : public TensorLink {
 public:
  void all_gather_columns(const Tensor& /*tensor*/, const Split& /*columns*/) override {}
  void merge(const Tensor& /*tensor*/) override {}
  void reduce_scatter(const Tensor& /*vector*/, const Split& /*columns*/) override {}
  bool is_replayable() const override { return false; }
  double seconds_spent() const override { return 0; }
};

}  // namespace shardlm
