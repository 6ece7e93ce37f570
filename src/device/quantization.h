// What the numbers of a q8, q6 or q4 matrix mean, on every device.
//
// Each block of a row is first mixed: some columns' signs are flipped, and it is multiplied by a
// Hadamard matrix. Inputs are mixed alike, and divided by the matrix's order, so dot products stay
// as they were. Mixing spreads outliers, which lets a long block share one f32 scale, and so lets
// nearly all of a product be integer arithmetic.
//
// A mixed weight is its block's scale times an integer level. A mixed input is rounded to 127 steps
// either side of zero, on a scale for each token and block.
#pragma once

#include <algorithm>
#include <cstdint>

#include "device/storage.h"

namespace shardlm {

constexpr int64_t block_count(const MatrixShape& shape) {
  return divide_up(shape.columns, block_columns);
}

// With the padding.
constexpr int64_t columns_in_block(const MatrixShape& shape, int64_t block) {
  return std::min(int64_t{block_columns},
                  round_up(shape.columns, group_columns) - (block * block_columns));
}

// Without the flips, a block's mean would become an outlier. `column` counts from the block's
// start.
constexpr bool flips_sign(uint32_t column) {
  const uint32_t spread = (column + 1) * 0x9E3779B1U;
  return ((spread ^ (spread >> 15)) * 0x85EBCA6BU) >> 31 != 0;
}

// A block of three groups is mixed as three of one, as Sylvester's matrices have no such order.
constexpr int64_t mixing_order(int64_t columns) {
  return columns & -columns;
}

// A level is just its code, unless the format has factors, as q4 does. Then it is the code times a
// factor that each part of the block has, and fits a byte, as those of q8 do.
constexpr bool has_factors(WeightFormat format) {
  return traits_of(format).columns_per_factor_word > 0;
}

constexpr int64_t part_columns = 16;

// Four bits give -16 to -9, or 8 to 15. The sign picks the side on which the codes reach further.
constexpr int factor_of(int bits) {
  return bits < 8 ? bits + 8 : bits - 24;
}

// Measured to be about the best level for the largest weight of a block in q4.
constexpr float q4_extreme_level = 123;

// Zero where the inverse would overflow. A scale that is not finite spoils the products by itself.
constexpr float inverse_of(float scale) {
  return scale > 1e-30F ? 1 / scale : 0;
}

}  // namespace shardlm
