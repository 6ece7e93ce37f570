// The CPU's layout of the formats with mixed blocks, and of the inputs that they multiply.
//
// A block of a strip has a line of scales, if the format has factors a line of them for each 8
// parts, and then each part's codes. Those come in quads of four adjacent columns, a byte for each,
// which a format packs into a row's lane of a few lines. They are stored unsigned, as x86's byte
// products want one side to be.
#pragma once

#include <array>
#include <cstdint>

#include "device/cpu/formats/format.h"
#include "device/cpu/matmul/strips.h"
#include "device/quantization.h"

namespace shardlm {

constexpr int part_quads = part_columns / 4;
constexpr int block_parts = block_columns / part_columns;
constexpr int parts_per_factor_line = 8;

// What is stored for a code of zero.
constexpr int zero_code(WeightFormat format) {
  return -traits_of(format).lowest_code;
}

constexpr int part_lines(WeightFormat format) {
  return code_bits(format) / 2;
}

// Of a block that has this many parts.
constexpr int64_t header_bytes(WeightFormat format, int64_t parts) {
  return line_bytes * (1 + (has_factors(format) ? divide_up(parts, parts_per_factor_line) : 0));
}

constexpr int64_t block_bytes(WeightFormat format, int64_t parts = block_parts) {
  return header_bytes(format, parts) + (parts * part_lines(format) * line_bytes);
}

constexpr int64_t parts_in_block(const MatrixShape& shape, int64_t block) {
  return columns_in_block(shape, block) / part_columns;
}

// So many tokens' inputs are about worth waking a thread to round.
constexpr int64_t rounded_tokens_per_task = 4;

// A token's mixed input in one block. It is the same on every processor of one arithmetic.
struct RoundedInput {
  std::array<int8_t, block_columns> levels;
  float scale;
};
static_assert(sizeof(RoundedInput) == rounded_block_words * sizeof(int32_t));

// With what this processor's way of multiplying needs.
struct OperandBlock : RoundedInput {
  // Where dot products with unsigned codes start, to cancel the offset: the block's, and for
  // factors each part's.
  int32_t start;
  std::array<int32_t, block_parts> part_starts;
};

// Operands lie a block at a time.
inline OperandBlock* operand_block(Operands operands, int64_t block, int64_t token) {
  return reinterpret_cast<OperandBlock*>(operands.data) + (block * operands.tokens) + token;
}

// One row's part of a block.
struct RoundedBlock {
  float scale = 0;
  std::array<uint32_t, block_parts / parts_per_factor_line> factor_bits{};
  std::array<uint32_t, block_columns / 4> quads;
};

}  // namespace shardlm
