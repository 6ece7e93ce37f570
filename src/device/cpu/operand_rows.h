// A Linear's input in the form that its matrix multiplies, whatever the format.
#pragma once

#include <cstddef>
#include <cstdint>

#include "device/cpu/quantized/blocks.h"
#include "device/cpu/simd_kernels.h"

namespace shardlm {

// A view of memory that is aligned to a cache line.
class OperandRows {
 public:
  OperandRows(Isa isa, const MatrixShape& shape, int64_t tokens, std::byte* memory);

  static int64_t bytes_per_token(Isa isa, const MatrixShape& shape);

  // About worth waking a thread for.
  static int64_t tokens_per_fill(const MatrixShape& shape) {
    return is_quantized(shape.format) ? 4 : tokens_per_task;
  }

  // Lets the rows be taken into a set of any other size.
  void make_portable() { blocks_.is_portable = true; }

  // From these tokens of the kernel's input.
  void fill(const Linear& kernel, Range tokens) const;
  // Row r becomes that of `source` for token `tokens[r]`.
  void take(const OperandRows& source, const int32_t* tokens) const;

  void multiply(const Linear& kernel, const LinearPiece& piece) const;

 private:
  Isa isa_;
  // One of these two is in use.
  Tensor rows_;
  Operands blocks_;
  // Zero for a matrix that is not quantized.
  int64_t block_count_ = 0;
};

}  // namespace shardlm
