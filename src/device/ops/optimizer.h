// The optimizers, and the sum of squares that clips their gradient.
#pragma once

#include "base/exact_sum.h"
#include "device/tensor.h"

namespace shardlm {

// The sum of the squares, with a relative error under 1e-5 at any length. No input gives 0.
struct SumSquares {
  static constexpr const char* name = "sum of squares";
  Tensor input;   // [1, any]
  Tensor output;  // [1, 1]
};

constexpr int64_t square_block_elements = 32;

// Adds the squares to an ExactSum, in f32 sums of square_block_elements each. So the total is the
// same however a vector is cut between those blocks. Only CPUs have it.
struct AddSquares {
  static constexpr const char* name = "exact sum of squares";
  Tensor input;  // f64 [1, any], which is read as f32
  ExactSum* sum = nullptr;
};

// What both optimizers work on. All are [1, count].
struct Update {
  Tensor weights;
  Tensor gradient;  // on CPUs it may be f64, which is read as f32
  // The gradient is multiplied by this as it is read.
  float gradient_scale = 1;
  float learning_rate = 0;
  // weights *= 1 - learning_rate * decoupled_decay, before the step.
  float decoupled_decay = 0;
  // gradient += coupled_decay * weights, after its scaling.
  float coupled_decay = 0;
  Tensor rounded;  // bf16, or none: receives the new weights
};

// first = beta1 * first + (1 - beta1) * gradient; second likewise with beta2 and gradient^2
// weights -= learning_rate / first_correction * first / (sqrt(second / second_correction) +
// epsilon)
struct AdamUpdate {
  static constexpr const char* name = "Adam update";
  Update update;
  Tensor first;
  Tensor second;
  // In f64, since 1 - beta2 is too coarse in f32.
  double beta1 = 0;
  double beta2 = 0;
  float epsilon = 0;
  float first_correction = 1;
  float second_correction = 1;
};

// velocity = momentum * velocity + gradient; weights -= learning_rate * velocity
// With no velocity, the gradient stands in for it.
struct SgdUpdate {
  static constexpr const char* name = "SGD update";
  Update update;
  Tensor velocity;
  float momentum = 0;
};

}  // namespace shardlm
