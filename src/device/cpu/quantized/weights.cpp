// Quantizes rows of weights a block at a time, and restores them.
#include <algorithm>
#include <array>
#include <cstring>

#include "device/cpu/quantized/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/quantized/weights.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "device/cpu/quantized/mixing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

// One row's part of a block.
struct RoundedBlock {
  float scale = 0;
  std::array<uint32_t, block_parts / parts_per_factor_line> factor_bits{};
  std::array<uint32_t, block_columns / 4> quads;
};

// Stores the codes nearest to `values` times `factor`.
HWY_INLINE void store_codes(Vector values, Vector factor, int zero, int64_t column,
                            RoundedBlock& block) {
  store_low_bytes(hn::MulAdd(values, factor, splat(rounder + static_cast<float>(zero))),
                  reinterpret_cast<uint8_t*>(block.quads.data()) + column);
}

void round_plainly(WeightFormat format, const float* mixed, int64_t columns, float size,
                   RoundedBlock& block) {
  block.scale = size / static_cast<float>(top_level(format));
  const Vector inverse = splat(inverse_of(block.scale));
  const int zero = zero_code(format);
  for (int64_t column = 0; column < columns; column += lanes) {
    store_codes(load(mixed + column), inverse, zero, column, block);
  }
}

HWY_INLINE Vector nearest_code(Vector quotient) {
  return hn::Clamp(hn::Round(quotient), splat(-8), splat(7));
}

// For a part in each lane, the factor that leaves the least squared error.
Vector best_factors(const float* parts, Vector inverse_scale) {
  const Integers offsets = hn::Mul(hn::Iota(integers, 0), hn::Set(integers, part_columns));
  Vector weights[part_columns];
  Vector highest = splat(0);
  Vector lowest = splat(0);
  for (int64_t column = 0; column < part_columns; ++column) {
    weights[column] = hn::Mul(hn::GatherIndex(floats, parts + column, offsets), inverse_scale);
    highest = hn::Max(highest, weights[column]);
    lowest = hn::Min(lowest, weights[column]);
  }
  // The extreme weight goes to the negative codes, which reach further.
  const auto is_negative = hn::Gt(highest, hn::Neg(lowest));
  Vector best = splat(factor_of(0));
  Vector least_error = splat(hwy::HighestValue<float>());
  for (int bits = 0; bits < 8; ++bits) {
    const Vector factor =
        hn::IfThenElse(is_negative, splat(static_cast<float>(factor_of(bits + 8))),
                       splat(static_cast<float>(factor_of(bits))));
    const Vector inverse = hn::Div(splat(1), factor);
    Vector error = splat(0);
#pragma GCC unroll 16
    for (const Vector weight : weights) {
      const Vector residue = hn::NegMulAdd(nearest_code(hn::Mul(weight, inverse)), factor, weight);
      error = hn::MulAdd(residue, residue, error);
    }
    best = hn::IfThenElse(hn::Lt(error, least_error), factor, best);
    least_error = hn::Min(error, least_error);
  }
  return best;
}

void round_in_parts(float* mixed, int64_t columns, float size, RoundedBlock& block) {
  std::fill(mixed + columns, mixed + block_columns, 0.0F);
  const float first_scale = size / q4_extreme_level;
  const Vector inverse_scale = splat(inverse_of(first_scale));
  const int64_t parts = columns / part_columns;
  std::array<float, block_parts> factors{};
  for (int64_t part = 0; part < parts; part += lanes) {
    store(best_factors(mixed + (part * part_columns), inverse_scale), &factors[part]);
  }

  Vector products = splat(0);
  Vector squares = splat(0);
  for (int64_t part = 0; part < parts; ++part) {
    const float factor = factors[part];
    const auto bits = static_cast<uint32_t>(static_cast<int>(factor) + 8) & 0xF;
    block.factor_bits[part / parts_per_factor_line] |= bits << (4 * (part % parts_per_factor_line));
    for (int64_t column = part * part_columns; column < (part + 1) * part_columns;
         column += lanes) {
      const Vector weights = hn::Mul(load(mixed + column), inverse_scale);
      const Vector codes = nearest_code(hn::Mul(weights, splat(1 / factor)));
      store_codes(codes, splat(1), zero_code(WeightFormat::q4), column, block);
      const Vector levels = hn::Mul(codes, splat(factor));
      products = hn::MulAdd(levels, weights, products);
      squares = hn::MulAdd(levels, levels, squares);
    }
  }
  // The scale is then fitted to the levels by least squares.
  const float square = hn::ReduceSum(floats, squares);
  block.scale = first_scale * (square > 0 ? hn::ReduceSum(floats, products) / square : 1);
}

void store_block(WeightFormat format, const RoundedBlock& block, int64_t parts, std::byte* lane) {
  const auto put = [&lane](auto word) {
    std::memcpy(lane, &word, lane_bytes);
    lane += line_bytes;
  };
  put(block.scale);
  for (int64_t line = 1; line < header_bytes(format, parts) / line_bytes; ++line) {
    put(block.factor_bits[line - 1]);
  }
  for (int64_t part = 0; part < parts; ++part) {
    const uint32_t* quads = &block.quads[part * part_quads];
    if (format == WeightFormat::q8) {
#pragma GCC unroll 4
      for (int line = 0; line < 4; ++line)
        put(quads[line]);
    } else if (format == WeightFormat::q6) {
      for (int line = 0; line < 3; ++line)
        put(quads[line] | ((quads[3] << (6 - (2 * line))) & 0xC0C0C0C0));
    } else {
      for (int line = 0; line < 2; ++line)
        put(quads[line] | (quads[line + 2] << 4));
    }
  }
}

template <class Element>
void quantize_block(const Element* weights, int64_t count, const Matrix& matrix, int64_t index,
                    std::byte* lane) {
  const MatrixShape shape = matrix.shape;
  const int64_t parts = parts_in_block(shape, index);
  const int64_t columns = parts * part_columns;
  HWY_ALIGN float mixed[block_columns];
  const float* column_scales = matrix.column_scales;
  const float size = mix_block(count, columns, mixed, [&](int64_t column, int64_t left) HWY_ATTR {
    const Vector value = load(weights + column, left);
    if (column_scales == nullptr) return value;
    return hn::Mul(value, load(column_scales + (index * block_columns) + column, left));
  });
  RoundedBlock block;
  if (shape.format == WeightFormat::q4) {
    round_in_parts(mixed, columns, size, block);
  } else {
    round_plainly(shape.format, mixed, columns, size, block);
  }
  store_block(shape.format, block, parts, lane);
}

void quantize(const Tensor& rows, const Matrix& matrix, int64_t first_row) {
  const MatrixShape shape = matrix.shape;
  for (int64_t row = 0; row < rows.rows; ++row) {
    const auto [strip, lane] = find_row(matrix, first_row + row);
    for (int64_t index = 0; index < block_count(shape); ++index) {
      const int64_t first = index * block_columns;
      const int64_t count = std::min(block_columns, shape.columns - first);
      std::byte* target = strip + (index * block_bytes(shape.format)) + (lane * lane_bytes);
      if (rows.dtype == DType::bf16) {
        quantize_block(rows.row<Bf16>(row) + first, count, matrix, index, target);
        continue;
      }
      std::array<float, block_columns> wide;
      widen(rows.dtype, rows.row(row) + (first * size_of(rows.dtype)),
            {wide.data(), static_cast<size_t>(count)});
      quantize_block(wide.data(), count, matrix, index, target);
    }
  }
}

int level_at(WeightFormat format, const std::byte* lane, int64_t parts, int64_t column) {
  const int64_t part = column / part_columns;
  const int64_t quad = column / 4 % part_quads;
  const auto byte = [&](int64_t line) {
    return std::to_integer<int>(lane[header_bytes(format, parts) + (column % 4) +
                                     (((part * part_lines(format)) + line) * line_bytes)]);
  };
  if (format == WeightFormat::q8) return byte(quad) - zero_code(format);
  if (format == WeightFormat::q6) {
    const int code =
        quad < 3 ? byte(quad) & 63 : (byte(0) >> 6) | (byte(1) >> 6 << 2) | (byte(2) >> 6 << 4);
    return code - zero_code(format);
  }
  uint32_t factor_bits = 0;
  std::memcpy(&factor_bits, lane + ((1 + (part / parts_per_factor_line)) * line_bytes), lane_bytes);
  return (((byte(quad % 2) >> (quad / 2 * 4)) & 15) - zero_code(format)) *
         factor_of(static_cast<int>((factor_bits >> (4 * (part % parts_per_factor_line))) & 15));
}

void add_restored_row(const Matrix& matrix, int64_t row, float* target) {
  const MatrixShape shape = matrix.shape;
  const auto [strip, lane] = find_row(matrix, row);
  for (int64_t index = 0; index < block_count(shape); ++index) {
    const std::byte* source = strip + (index * block_bytes(shape.format)) + (lane * lane_bytes);
    const int64_t parts = parts_in_block(shape, index);
    const int64_t columns = parts * part_columns;
    HWY_ALIGN float block[block_columns];
    for (int64_t column = 0; column < columns; ++column) {
      block[column] = static_cast<float>(level_at(shape.format, source, parts, column));
    }
    transform(columns, block);
    float scale = 0;
    std::memcpy(&scale, source, lane_bytes);
    scale /= static_cast<float>(mixing_order(columns));
    const int64_t first = index * block_columns;
    for (int64_t column = 0; column < std::min(columns, shape.columns - first); ++column) {
      const float column_scales =
          matrix.column_scales == nullptr ? 1 : matrix.column_scales[first + column];
      target[first + column] += block[column] * column_signs[column] * scale / column_scales;
    }
  }
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardlm {

void quantize_rows(Isa isa, const Tensor& rows, const Matrix& matrix, int64_t first_row) {
  SHARDLM_BUILT_FOR(isa, quantize)(rows, matrix, first_row);
}

void add_quantized_row(Isa isa, const Matrix& matrix, int64_t row, float* target) {
  SHARDLM_BUILT_FOR(isa, add_restored_row)(matrix, row, target);
}

}  // namespace shardlm
#endif
