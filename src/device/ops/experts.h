// A mixture of experts: routing, inference's two products, and what training adds.
#pragma once

#include <span>

#include "device/ops/matmul.h"

namespace shardlm {

// A choice is one token's use of one expert. A step's choices are listed by expert, then by token.
struct Choices {
  Tensor bounds;   // i32 [1, experts + 1]: each expert's first choice, then the end of the last's
  Tensor tokens;   // i32 [1, choices]
  Tensor weights;  // [1, choices]

  // Of these experts alone. Their choices keep their numbers.
  Choices of(Range experts) const {
    return {bounds.slice_columns({experts.begin, experts.end + 1}), tokens, weights};
  }
};

// Each token chooses the routed experts with the highest scores, ties to the lowest, and weighs
// them by the softmax of those experts' scores. It also chooses every shared expert, and weighs it
// by the sigmoid of its score. Scores that are not finite still make valid choices.
struct Route {
  static constexpr const char* name = "route";
  Tensor scores;  // [tokens, experts]: the routed experts, then the shared ones
  int64_t shared = 0;
  int64_t chosen = 1;
  // Makes the chosen routed experts' weights add up to one.
  bool normalizes = false;
  Choices choices;  // with room for tokens * (chosen + shared)
};

// Of a loss that depends on the choices' weights, plus for each token the sum over the routed
// experts of their cost times their probability, which is the softmax of all their scores.
struct RouteGradient {
  static constexpr const char* name = "route gradient";
  Route forward;           // after it has run
  Tensor weight_gradient;  // [1, choices]
  Tensor costs;            // [1, routed experts], or none
  Tensor token_costs;      // [1, tokens]: each token's sum is added to it, if there are costs
  Tensor score_gradient;   // like the scores
};

// weights[c] = choices.weights[c] * scales[the expert of choice c]. Only CPUs have it.
struct ScaleChoices {
  static constexpr const char* name = "scale choices";
  Choices choices;
  Tensor scales;   // narrow [1, experts]
  Tensor weights;  // it may be the choices'
};

struct ScaleChoicesGradient {
  static constexpr const char* name = "scale choices gradient";
  ScaleChoices forward;
  Tensor gradient;         // [1, choices]: the new weights', which becomes the old ones'
  Tensor scale_gradients;  // [tokens, experts]: each token's term of the scales' gradient
};

// output[r] = weights[r] * input[r]
struct WeighRows {
  static constexpr const char* name = "weigh rows";
  Tensor input;    // narrow
  Tensor weights;  // [1, rows]
  Tensor output;   // narrow
};

struct WeighRowsGradient {
  static constexpr const char* name = "weigh rows gradient";
  Tensor input;
  Tensor weights;
  Tensor gradient;         // narrow: the output's, which becomes the input's
  Tensor weight_gradient;  // [1, rows]
};

// A row for each choice: what Linear gives for its token with its expert's matrix. The matrices
// have one size. They may differ in format, and those of one format share their column scales.
struct ExpertsUp {
  static constexpr const char* name = "experts and activation";
  Tensor input;  // f32 or bf16 [tokens, columns]; a GPU refuses to normalize bf16
  Norm norm;
  std::span<const Matrix> weights;
  Activation activation = Activation::none;
  Choices choices;
  Tensor output;  // f32 or bf16 [these experts' choices, outputs]
  // None, or one for each matrix, as in Linear.
  std::span<const Tensor> biases;
};

// For each choice in order, output[its token] += its weight * (its expert's matrix * its row + its
// expert's bias).
struct ExpertsDown {
  static constexpr const char* name = "experts and add";
  Tensor input;  // f32 or bf16 [these experts' choices, columns]
  std::span<const Matrix> weights;
  Choices choices;
  Tensor output;  // f32 or bf16 [tokens, outputs]
  // As in ExpertsUp.
  std::span<const Tensor> biases;
};

}  // namespace shardlm
