// Quantizes weights a block at a time. Several scales are tried, one in each lane, and the one with
// the least squared error is kept.
#include <algorithm>
#include <array>
#include <cstring>

#include "device/cpu/quantized/blocks.h"
#include "device/cpu/quantized/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/quantized/weights.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "device/cpu/quantized/integers-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

constexpr int64_t trials = 16;

class BlockQuantizer {
 public:
  explicit BlockQuantizer(WeightFormat format)
      : least_(static_cast<float>(-zero_code(format))), most_(-least_ - 1) {
    // With few levels it pays to clip the largest weight a little, and with many it never does.
    const float first = format == WeightFormat::q4 ? least_ - 1.4F : least_ - 0.4F;
    const float step = format == WeightFormat::q4 ? 0.175F : -least_ / 160;
    for (int64_t trial = 0; trial < trials; ++trial) {
      extreme_levels_[trial] = first + (step * static_cast<float>(trial));
    }
  }

  // Returns the scale. A weight that is not finite spoils it, and so every product.
  hwy::float16_t quantize(const float* weights, uint8_t* codes) const {
    const float size = largest_size(weights);
    const bool is_usable = size > 1e-12F && size < 1e12F;
    const hwy::float16_t scale = hwy::F16FromF32(is_usable ? best_scale(weights, size) : size);
    const float rounded = hwy::F32FromF16(scale);
    const Vector inverse = splat(rounded == 0 ? 0 : 1 / rounded);
    const hn::Rebind<uint8_t, Floats> narrow;
    for (int64_t index = 0; index < block_columns; index += lanes) {
      const Vector code = hn::Sub(level(load(weights + index), inverse), splat(least_));
      hn::StoreU(hn::DemoteTo(narrow, hn::ConvertTo(integers, code)), narrow, codes + index);
    }
    return scale;
  }

 private:
  Vector level(Vector weight, Vector inverse_scale) const {
    return hn::Clamp(hn::Round(hn::Mul(weight, inverse_scale)), splat(least_), splat(most_));
  }

  float best_scale(const float* weights, float size) const {
    // The levels reach further on the negative side, so the extreme weight goes there.
    auto is_positive = hn::Eq(load(weights), splat(size));
    for (int64_t index = lanes; index < block_columns; index += lanes) {
      is_positive = hn::Or(is_positive, hn::Eq(load(weights + index), splat(size)));
    }
    const Vector per_extreme = splat((hn::AllFalse(floats, is_positive) ? -1 : 1) / size);

    float least_error = hwy::HighestValue<float>();
    float best = 0;
    for (int64_t trial = 0; trial < trials; trial += lanes) {
      const Vector inverse = hn::Mul(load(&extreme_levels_[trial]), per_extreme);
      // In units of a level, and as the small residues, which keeps the errors apart in f32.
      Vector residues = splat(0);
      Vector products = splat(0);
      Vector squares = splat(0);
      for (int64_t index = 0; index < block_columns; ++index) {
        const Vector levels = level(splat(weights[index]), inverse);
        const Vector residue = hn::MulSub(splat(weights[index]), inverse, levels);
        residues = hn::MulAdd(residue, residue, residues);
        products = hn::MulAdd(residue, levels, products);
        squares = hn::MulAdd(levels, levels, squares);
      }
      // Each scale is then fitted to its levels by least squares.
      const Vector stretch = hn::Div(products, squares);
      const Vector scales = hn::Div(hn::Add(splat(1), stretch), inverse);
      const Vector errors =
          hn::Div(hn::NegMulAdd(stretch, products, residues), hn::Mul(inverse, inverse));
      const float error = hn::ReduceMin(floats, errors);
      if (error >= least_error) continue;
      least_error = error;
      best = hn::GetLane(hn::Compress(scales, hn::Eq(errors, splat(error))));
    }
    return best;
  }

  float least_;
  float most_;
  // What the extreme weight is scaled to, in each trial.
  std::array<float, trials> extreme_levels_{};
};

void store_codes(WeightFormat format, const uint8_t* codes, std::byte* lane) {
  std::array<uint32_t, size_t{2} * block_quads> words{};
  const auto add = [&](CodeBits bits, uint32_t quad) {
    words[bits.line] |= (quad & (bits.mask * 0x01010101U)) << bits.shift;
  };
  for (int block = 0; block < 2; ++block) {
    for (int quad = 0; quad < block_quads; ++quad, codes += lane_bytes) {
      uint32_t word = 0;
      std::memcpy(&word, codes, lane_bytes);
      add(low_bits(format, block, quad), word);
      if (format == WeightFormat::q6) add(high_bits(block, quad), word >> 4);
    }
  }
  for (int line = 0; line < 2 * code_bits(format); ++line) {
    std::memcpy(lane + (line * line_bytes), &words[line], lane_bytes);
  }
}

void quantize(const Tensor& rows, const Matrix& matrix, int64_t first_row) {
  const WeightFormat format = matrix.shape.format;
  const BlockQuantizer quantizer(format);
  for (int64_t row = 0; row < rows.rows; ++row) {
    auto [group, lane] = find_row(matrix, first_row + row);
    for (int64_t column = 0; column < rows.columns; column += group_columns) {
      const int64_t count = std::min(group_columns, rows.columns - column);
      std::array<float, group_columns> weights{};
      if (rows.dtype == DType::bf16) {
        convert(rows.row<Bf16>(row) + column, count, weights.data());
      } else {
        widen(rows.dtype, rows.row(row) + (column * size_of(rows.dtype)),
              {weights.data(), static_cast<size_t>(count)});
      }
      std::array<uint8_t, group_columns> codes{};
      auto* scales = reinterpret_cast<hwy::float16_t*>(group + scale_offset_bytes(format));
      for (int64_t block = 0; block < 2; ++block) {
        if (mixes_blocks(format)) mix_block(&weights[block * block_columns], 1);
        scales[(block * strip_rows) + lane] =
            quantizer.quantize(&weights[block * block_columns], &codes[block * block_columns]);
      }
      store_codes(format, codes.data(), group + (lane * lane_bytes));
      group += group_bytes(format);
    }
  }
}

void add_restored_row(const Matrix& matrix, int64_t row, float* target) {
  const WeightFormat format = matrix.shape.format;
  const auto [strip, lane] = find_row(matrix, row);
  for (int64_t first = 0; first < matrix.shape.columns; first += block_columns) {
    const std::byte* group = strip + (first / group_columns * group_bytes(format));
    const auto block = static_cast<int>(first / block_columns % 2);
    const auto* scales = reinterpret_cast<const uint16_t*>(group + scale_offset_bytes(format));
    const float scale = float_from_f16(scales[(block * strip_rows) + lane]);

    std::array<float, block_columns> weights{};
    for (int column = 0; column < block_columns; ++column) {
      const auto read = [&](CodeBits bits) {
        const std::byte byte = group[(bits.line * line_bytes) + (lane * lane_bytes) + (column % 4)];
        return std::to_integer<int>(byte >> bits.shift) & bits.mask;
      };
      int level = read(low_bits(format, block, column / 4)) - zero_code(format);
      if (format == WeightFormat::q6) level += 16 * read(high_bits(block, column / 4));
      weights[column] = static_cast<float>(level) * scale;
    }
    if (mixes_blocks(format)) mix_block(weights.data(), 1.0F / block_columns);
    for (int64_t column = first; column < std::min(matrix.shape.columns, first + block_columns);
         ++column) {
      target[column] += weights[column - first];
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
