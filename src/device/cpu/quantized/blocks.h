// The CPU's layout of quantized matrices, and of the inputs that they multiply.
//
// A block of a strip has a line of scales, in q4 a line of factors for each 8 parts, and then each
// part's codes. A row's lane holds four adjacent columns (a quad), a byte for each:
//
//   q8: four lines, one for each quad
//   q6: three lines, whose top two bits are the fourth quad's, lowest first
//   q4: two lines, with the third and fourth quads in the high halves
//
// Codes are stored unsigned, as x86's byte products want one side to be.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "device/cpu/strips.h"
#include "device/quantization.h"

namespace shardlm {

constexpr int part_quads = part_columns / 4;
constexpr int block_parts = block_columns / part_columns;
constexpr int parts_per_factor_line = 8;

// What is stored for a code of zero.
constexpr int zero_code(WeightFormat format) {
  return format == WeightFormat::q4 ? 8 : top_level(format);
}

constexpr int part_lines(WeightFormat format) {
  return code_bits(format) / 2;
}

// Of a block that has this many parts.
constexpr int64_t header_bytes(WeightFormat format, int64_t parts) {
  return line_bytes *
         (1 + (format == WeightFormat::q4 ? divide_up(parts, parts_per_factor_line) : 0));
}

constexpr int64_t block_bytes(WeightFormat format, int64_t parts = block_parts) {
  return header_bytes(format, parts) + (parts * part_lines(format) * line_bytes);
}

constexpr int64_t parts_in_block(const MatrixShape& shape, int64_t block) {
  return columns_in_block(shape, block) / part_columns;
}

// A token's mixed input in one block.
struct OperandBlock {
  std::array<int8_t, block_columns> levels;
  float scale;
  // Where dot products with unsigned codes start, to cancel the offset: the block's, and in q4 each
  // part's.
  int32_t start;
  std::array<int32_t, block_parts> part_starts;
};

// A step's tokens, a block at a time.
struct Operands {
  OperandBlock* blocks = nullptr;
  int64_t tokens = 0;
  // They have both kinds of start, and not only the one that this many tokens use.
  bool is_portable = false;

  OperandBlock* at(int64_t block, int64_t token) const { return blocks + (block * tokens) + token; }
};

}  // namespace shardlm
