// What the CPU needs of a weight format. A format's file defines, for each instruction set,
// `FormatKernels format_kernels(FormatTag<its format>, bool has_dots)`, and Linear, the experts and
// Embed do the rest.
#pragma once

#include <cstddef>
#include <cstdint>

#include "device/ops/matmul.h"

namespace shardlm {

// The most tokens in a piece of Linear.
constexpr int64_t max_linear_tokens = 258;
// Linear is fastest on whole multiples of this many tokens.
constexpr int64_t linear_token_granule = 6;

// Work on this many tokens' rows is about worth waking a thread for.
constexpr int64_t tokens_per_task = 16;

// A thread's task within Linear.
struct LinearPiece {
  Range tokens;
  // They start on a strip.
  Range outputs;
  // How far the thread will likely go on, and so may fetch ahead.
  int64_t horizon = 0;
  // If set, token t's outputs are multiplied by `weights[t]`, and go to row `rows[t]`.
  const int32_t* rows = nullptr;
  const float* weights = nullptr;
};

// Some tokens of a Linear's input, in the form that a format multiplies.
struct Operands {
  // Aligned to a cache line.
  std::byte* data = nullptr;
  int64_t tokens = 0;
  // They must suit a product of any number of tokens, and not only of this many.
  bool will_be_gathered = false;
};

// Each is a task for one thread.
struct FormatKernels {
  // Stores whole rows from `first_row` on: of f32, f16 or bf16, or a coded format's words as i32.
  void (*pack)(const Tensor& rows, const Matrix& matrix, int64_t first_row);
  // Unpacks a row, and adds it to `target`.
  void (*add_row)(const Matrix& matrix, int64_t row, float* target);
  // Only of a quantized format. Unpacks one block of a strip, as a line of 16 rows for each column.
  void (*unpack_block)(const Matrix& matrix, const std::byte* strip, int64_t block,
                       float* lines) = nullptr;

  // For each token, in whole cache lines.
  int64_t (*operand_bytes)(const MatrixShape& shape);
  // Normalizes and rounds these tokens of the input.
  void (*make_operands)(const Linear& kernel, Range tokens, Operands operands);
  // So many are about worth waking a thread for.
  int64_t tokens_per_task;
  // The target's token t becomes the source's `tokens[t]`.
  void (*gather_operands)(const MatrixShape& shape, Operands source, const int32_t* tokens,
                          Operands target);

  void (*multiply)(const Linear& kernel, Operands operands, const LinearPiece& piece);
};

template <WeightFormat>
struct FormatTag {};

}  // namespace shardlm
