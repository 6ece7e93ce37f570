// The device memory for one step's activations. It is laid out once, so the token loop allocates
// nothing.
#pragma once

#include <vector>

#include "infer/step/step_plan.h"
#include "model/weights/weight_layout.h"

namespace shardlm {

// Each tensor is as large as any layer of any step needs.
struct Activations {
  Tensor residual;
  // A mixer's inputs, a router's scores, an adapted expert's inputs, or a branch on its way to a
  // norm.
  Tensor projected;
  // A mixer's output, then the MLP's hidden values.
  Tensor gathered;
  // Only with an adapter: its A x, and the MLP's hidden values in f32 around their activation.
  Tensor reduced;
  Tensor unactivated;
  Tensor activated;
  Choices choices;
  Tensor predicting;
  Tensor logits;
  // One for each of the model's ropes.
  std::vector<Tensor> frequencies;
  std::vector<Tensor> rotations;
  int64_t bytes = 0;
};

// As with lay_out_weights, null `memory` gives shapes and sizes alone.
Activations lay_out_activations(const ModelSpec& spec, const WeightLayout& weights,
                                StepLimits limits, std::byte* memory = nullptr);

}  // namespace shardlm
