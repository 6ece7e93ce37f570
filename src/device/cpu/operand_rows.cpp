#include "device/cpu/operand_rows.h"

#include <cstring>

#include "device/cpu/quantized/kernels.h"

namespace shardlm {
namespace {

DType operand_dtype(Isa isa, const MatrixShape& shape) {
  return shape.format == WeightFormat::bf16 ? simd_kernels(isa).bf16_operand : DType::f32;
}

}  // namespace

OperandRows::OperandRows(Isa isa, const MatrixShape& shape, int64_t tokens, std::byte* memory)
    : isa_(isa) {
  if (is_quantized(shape.format)) {
    blocks_ = {reinterpret_cast<OperandBlock*>(memory), tokens};
    block_count_ = block_count(shape);
  } else {
    const DType dtype = operand_dtype(isa, shape);
    rows_ = {memory, dtype, tokens, shape.padded_columns(),
             bytes_per_token(isa, shape) / size_of(dtype)};
  }
}

int64_t OperandRows::bytes_per_token(Isa isa, const MatrixShape& shape) {
  if (is_quantized(shape.format)) {
    return round_up(block_count(shape) * int64_t{sizeof(OperandBlock)}, line_bytes);
  }
  // Rows an odd number of lines apart fall in different sets of the cache.
  const int64_t bytes = shape.padded_columns() * size_of(operand_dtype(isa, shape));
  return (divide_up(bytes, line_bytes) | 1) * line_bytes;
}

void OperandRows::fill(const Linear& kernel, Range tokens) const {
  if (block_count_ > 0) {
    quantize_input(isa_, kernel, tokens, blocks_);
  } else {
    simd_kernels(isa_).make_operands(kernel, tokens, rows_);
  }
}

void OperandRows::take(const OperandRows& source, const int32_t* tokens) const {
  for (int64_t block = 0; block < block_count_; ++block) {
    for (int64_t row = 0; row < blocks_.tokens; ++row) {
      *blocks_.at(block, row) = *source.blocks_.at(block, tokens[row]);
    }
  }
  for (int64_t row = 0; row < rows_.rows; ++row) {
    std::memcpy(rows_.row(row), source.rows_.row(tokens[row]), rows_.row_bytes());
  }
}

void OperandRows::multiply(const Linear& kernel, const LinearPiece& piece) const {
  if (block_count_ > 0) {
    project_quantized(isa_, kernel, blocks_, piece);
  } else {
    simd_kernels(isa_).project(kernel, rows_, piece);
  }
}

}  // namespace shardlm
