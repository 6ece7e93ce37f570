// Matrix products: inference's, on packed weights, and training's, on plain rows. The gradients of
// a Matmul are Matmuls with transposed factors.
#pragma once

#include <span>

#include "device/ops/activation.h"
#include "device/ops/norm.h"
#include "device/storage.h"
#include "device/tensor.h"

namespace shardlm {

// With y = weights * norm(input) + bias, the output is activation(y), or for a gated matrix
// activation(y's first half) * y's second half. A device may round the normalized input as the
// weights' format says. The input and the output are each f32 or bf16, whatever that format.
struct Linear {
  static constexpr const char* name = "linear";
  // [tokens, columns]; a GPU refuses to normalize bf16. Or, with no norm, RoundInput's output for
  // all the blocks.
  Tensor input;
  Norm norm;
  Matrix weights;
  Tensor bias;  // [1, matrix rows] or none
  Activation activation = Activation::none;
  // Adds to the output instead of replacing it. A GPU refuses to add to bf16.
  bool accumulate = false;
  Tensor output;  // [tokens, outputs]; apart from the input

  bool has_rounded_input() const { return input.dtype == DType::i32; }
};

// A rounded block's levels, a byte for each, and then its f32 scale.
constexpr int64_t rounded_block_words = (block_columns / 4) + 1;

// Rounds some blocks of an input as Linear would for these weights, whose format has mixed blocks.
// Only CPUs have it.
struct RoundInput {
  static constexpr const char* name = "round input";
  Tensor input;  // [tokens, columns]; the other blocks' columns are not read
  Matrix weights;
  Range blocks;
  Tensor output;  // i32 [tokens, rounded_block_words for each of those blocks]
};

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
  static constexpr const char* name = "matmul";
  Factor left;
  Factor right;
  float scale = 1;
  Tensor bias;    // narrow [1, n] or none
  Tensor addend;  // in the output's dtype, or none; it may be the output itself
  Tensor output;  // f32 or narrow
};

constexpr int64_t max_segment_rows = 512;

// A weight's gradient on the grid of device/grid.h. Each segment of the rows gives one term:
// scale * (sum over its rows k of left[k][m] * right[k][n]). Only CPUs have it.
struct GridMatmul {
  static constexpr const char* name = "matmul on the grid";
  Tensor left;   // narrow
  Tensor right;  // narrow
  // Each segment's first row, then the end of the last, all counted from any origin. There is at
  // least one segment, of 1 to max_segment_rows rows.
  std::span<const int32_t> bounds;
  float scale = 1;
  bool accumulate = false;
  Tensor output;  // f64
};

// Rounds the transpose of some rows of a quantized matrix to q8, so that Linear can take a gradient
// back through them. Neither matrix is gated. Only CPUs have it.
struct TransposeWeights {
  static constexpr const char* name = "transpose weights";
  Matrix weights;
  int64_t first_row = 0;  // it starts a strip
  // With an output for each of the weights' columns, and a column for each of those rows, which
  // end with a strip or with the matrix. It may hold anything before, and has no column scales.
  Matrix output;
};

}  // namespace shardlm
