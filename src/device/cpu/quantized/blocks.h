// The CPU's layout of quantized matrices, and of the activations that they multiply.
//
// A strip's columns go in groups of two blocks. In each line of a group, a row's lane has four
// adjacent columns (a quad), as unsigned codes: the integer weight plus zero_code().
//
//   q8: a line for each of the 16 quads
//   q4: 8 lines, with the first block's quads in the low halves of the bytes
//   q6: the same for the low four bits, then 4 lines of the high two
//
// The group's last line has the 16 rows' f16 scales for each block.
#pragma once

#include <array>
#include <cstdint>

#include "device/cpu/strips.h"

namespace shardlm {

constexpr int block_quads = block_columns / 4;

constexpr int zero_code(WeightFormat format) {
  return 1 << (code_bits(format) - 1);
}

constexpr int64_t scale_offset_bytes(WeightFormat format) {
  return line_bytes * 2 * code_bits(format);
}

constexpr int64_t group_bytes(WeightFormat format) {
  return scale_offset_bytes(format) + line_bytes;
}

// Some bits of a quad's codes: `mask` << `shift` in each byte of a line's lane.
struct CodeBits {
  int line = 0;
  int shift = 0;
  uint8_t mask = 0;
};

constexpr CodeBits low_bits(WeightFormat format, int block, int quad) {
  if (format == WeightFormat::q8) return {(block * block_quads) + quad, 0, 0xFF};
  return {quad, 4 * block, 0x0F};
}

// Only q6 has them.
constexpr CodeBits high_bits(int block, int quad) {
  return {block_quads + (quad / 2), (quad % 2 * 4) + (2 * block), 0x03};
}

// A token's activations in one block of columns.
struct OperandBlock {
  std::array<int8_t, block_columns> values;
  float scale;
  // Where a dot product with the codes starts, so that it cancels their zero_code().
  int32_t start;
};

}  // namespace shardlm
