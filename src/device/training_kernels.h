// The kernels of training, on plain rows. The conventions are those of kernels.h. A "narrow" tensor
// has the precision's type, f32 or bf16, which is the same for all of a kernel's narrow tensors.
// A kernel gives the same bits each time that it runs with the same shapes and settings.
#pragma once

#include <cstdint>
#include <variant>

#include "device/kernels.h"
#include "device/tensor.h"

namespace shardlm {

// A narrow matrix as it is stored, or read with its rows and columns swapped.
struct Factor {
  Tensor tensor;
  bool transposed = false;

  int64_t rows() const { return transposed ? tensor.columns : tensor.rows; }
  int64_t columns() const { return transposed ? tensor.rows : tensor.columns; }
};

// output[m][n] = scale * (sum over k of left[m][k] * right[n][k]) + bias[n] + addend[m][n]
// The depth k is at least 1. If `left` is transposed, so is `right`.
struct Matmul {
  Factor left;
  Factor right;
  float scale = 1;
  Tensor bias;    // narrow [1, n] or none
  Tensor addend;  // in the output's dtype, or none; it may be the output itself
  Tensor output;  // f32 or narrow
};

// output = scale * input, or output += that. Each is f32 or bf16; a sum's output is f32. The output
// may be the input.
struct Convert {
  Tensor input;
  bool accumulate = false;
  Tensor output;
  float scale = 1;
};

// Zeros, in any dtype.
struct Clear {
  Tensor output;
};

// output[r] = table[indices[r]], or with `accumulate` +=.
struct GatherRows {
  Tensor table;    // f32 or bf16
  Tensor indices;  // i32 [1, output rows]
  bool accumulate = false;
  Tensor output;
};

// table[indices[r]] += input[r], for each r in order. Indices may repeat.
struct ScatterRows {
  Tensor input;
  Tensor indices;  // i32 [1, input rows]
  Tensor table;
};

// output[0][c] = sum over r of input[r][c], or with `accumulate` +=. There is at least one row.
struct ColumnSums {
  Tensor input;  // narrow
  bool accumulate = false;
  Tensor output;
};

// A row may hold several groups of the norm's width, such as heads. Each is normalized alone.
struct Normalize {
  Tensor input;   // f32 or narrow
  Norm norm;      // rms or layer, with a narrow weight and bias
  Tensor output;  // narrow; it may be the input
};

// There is at least one row.
struct NormalizeGradient {
  Tensor input;  // as Normalize had it
  Norm norm;
  Tensor output_gradient;  // narrow
  // In the input's dtype. It may be `output_gradient` itself, unless it is added to.
  Tensor input_gradient;
  bool accumulate_input = false;
  // Summed over rows and groups. Each is [1, width], or none if it is not wanted.
  Tensor weight_gradient;
  Tensor bias_gradient;
  bool accumulate_weights = false;
};

// output = activation(input). An input of twice the output's columns is gated, as in Linear.
struct Activate {
  Tensor input;  // narrow
  Activation activation = Activation::none;
  Tensor output;  // narrow
};

struct ActivateGradient {
  Tensor input;  // as Activate had it
  Activation activation = Activation::none;
  Tensor output_gradient;  // narrow
  Tensor input_gradient;   // narrow; apart from the others
};

// Turns each head in place, as Attention does. Its gradient is the same kernel with `reverse`,
// which negates the sines.
struct Rotate {
  Tensor heads;  // narrow [tokens, heads * head_dim]
  int64_t head_dim = 0;
  Tensor rotation;  // RopeAngles' output
  bool reverse = false;
};

// Causal attention within each of several whole sequences that lie end to end. With bf16 a device
// may round probabilities, and their gradients, to bf16.
struct SelfAttention {
  Tensor queries;  // narrow [tokens, query heads * head_dim]
  Tensor keys;     // narrow [tokens, KV heads * head_dim]; the KV heads divide the query heads
  Tensor values;   // like the keys
  int64_t head_dim = 0;  // at most max_head_dim
  float scale = 1;
  int64_t window = 0;  // as in Attention
  // Dense i32 [1, sequences + 1]: each sequence's first token, then the count of tokens. No
  // sequence is empty.
  Tensor bounds;
  int64_t longest_sequence = 0;
  Tensor output;    // narrow, like the queries
  Tensor log_sums;  // dense [query heads, tokens]: log(sum(exp(scaled scores)))
};

struct SelfAttentionGradient {
  SelfAttention forward;  // after it has run
  Tensor output_gradient;
  // Narrow, and replaced.
  Tensor query_gradient;
  Tensor key_gradient;
  Tensor value_gradient;
};

// losses[r] = -log softmax(logits[r])[targets[r]], not finite if a logit is NaN or +infinity.
// gradient[r] = scale * (softmax(logits[r]) - onehot(targets[r]))
struct CrossEntropy {
  Tensor logits;
  Tensor targets;  // i32 [1, rows]
  float scale = 1;
  Tensor losses;    // [1, rows]
  Tensor gradient;  // narrow and apart from the logits, or none
};

// The sum of the squares, with a relative error under 1e-5 at any length. No input gives 0.
struct SumSquares {
  Tensor input;   // [1, any]
  Tensor output;  // [1, 1]
};

// What both optimizers work on. All are [1, count].
struct Update {
  Tensor weights;
  Tensor gradient;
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
  Update update;
  Tensor velocity;
  float momentum = 0;
};

using TrainingKernel =
    std::variant<Matmul, Convert, Clear, GatherRows, ScatterRows, ColumnSums, Normalize,
                 NormalizeGradient, Activate, ActivateGradient, Rotate, SelfAttention,
                 SelfAttentionGradient, CrossEntropy, SumSquares, AdamUpdate, SgdUpdate>;

}  // namespace shardlm
