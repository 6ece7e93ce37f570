// Linear on a quantized matrix. A block's dot product is an exact integer; each lane scales and
// adds those from left to right, in a tile of any size.
#include <cstddef>

#include "device/cpu/quantized/blocks.h"
#include "device/cpu/quantized/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/quantized/linear.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "device/cpu/panels-inl.h"
#include "device/cpu/quantized/integers-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

// Without it, products are added in pairs that saturate at 16 bits.
constexpr bool has_quad_sums = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL;

// Such pairs have no room for q8's codes, so there the weights lend their signs to the operands.
constexpr bool takes_signed_weights(WeightFormat format) {
  return !has_quad_sums && format == WeightFormat::q8;
}

void quantize_row(WeightFormat format, float* row, int64_t columns) {
  const hn::Rebind<int8_t, Floats> narrow;
  const int zero = takes_signed_weights(format) ? 0 : zero_code(format);
  for (int64_t index = 0; index < columns / block_columns; ++index) {
    float* values = row + (index * block_columns);
    if (mixes_blocks(format)) mix_block(values, 1.0F / block_columns);
    const float size = largest_size(values);
    const Vector inverse = splat(size > 1e-30F ? 127 / size : 0);
    OperandBlock block{.scale = size / 127};
    Integers sum = hn::Zero(integers);
    for (int64_t column = 0; column < block_columns; column += lanes) {
      const Integers levels = hn::NearestInt(hn::Mul(load(values + column), inverse));
      hn::StoreU(hn::DemoteTo(narrow, levels), narrow, &block.values[column]);
      sum = hn::Add(sum, levels);
    }
    block.start = hn::GetLane(hn::Mul(hn::SumOfLanes(integers, sum), hn::Set(integers, -zero)));
    hwy::CopyBytes<sizeof(block)>(&block, reinterpret_cast<OperandBlock*>(row) + index);
  }
}

void quantize_all(WeightFormat format, const Tensor& operands) {
  for (int64_t token = 0; token < operands.rows; ++token) {
    quantize_row(format, operands.row<float>(token), operands.columns);
  }
}

// One of an OperandBlock's words, in every lane.
HWY_INLINE Integers word_at(const std::byte* address) {
  int32_t word = 0;
  hwy::CopyBytes<lane_bytes>(address, &word);
  return hn::Set(integers, word);
}

template <WeightFormat Format>
HWY_INLINE Bytes load_codes(const std::byte* group, int block, int quad) {
  const hn::Repartition<uint16_t, Floats> pairs;
  const auto read = [&](CodeBits bits, int to_bit) HWY_ATTR {
    const auto line = hn::Load(pairs, reinterpret_cast<const uint16_t*>(group) +
                                          (bits.line * line_bytes / sizeof(uint16_t)));
    const auto moved = bits.shift >= to_bit ? hn::ShiftRightSame(line, bits.shift - to_bit)
                                            : hn::ShiftLeftSame(line, to_bit - bits.shift);
    return hn::And(hn::BitCast(bytes, moved), hn::Set(bytes, bits.mask << to_bit));
  };
  const CodeBits low = low_bits(Format, block, quad);
  if constexpr (Format == WeightFormat::q8) {
    return hn::Load(bytes, reinterpret_cast<const uint8_t*>(group) + (low.line * line_bytes));
  } else if constexpr (Format == WeightFormat::q6) {
    return hn::Or(read(low, 0), read(high_bits(block, quad), 4));
  } else {
    return read(low, 0);
  }
}

// Adds up the products of a block's quads in each lane.
template <WeightFormat Format>
struct Dots {
  // A whole block of q4 fits the 16-bit pairs, which then need widening only once.
  static constexpr bool stays_narrow = !has_quad_sums && Format == WeightFormat::q4;

  static HWY_INLINE Integers begin(Integers start) {
    return stays_narrow ? hn::Zero(integers) : start;
  }

  static HWY_INLINE Integers add(Integers dots, Bytes codes, Integers quad) {
    auto operands = hn::BitCast(signed_bytes, quad);
    if constexpr (has_quad_sums) {
      return hn::SumOfMulQuadAccumulate(integers, codes, operands, dots);
    } else {
      if constexpr (takes_signed_weights(Format)) {
        const auto weights = hn::BitCast(signed_bytes, hn::Xor(codes, hn::Set(bytes, 0x80)));
        operands = hn::IfNegativeThenNegOrUndefIfZero(weights, operands);
        codes = hn::BitCast(bytes, hn::Abs(weights));
      }
      const auto pairs = hn::SatWidenMulPairwiseAdd(shorts, codes, operands);
      return stays_narrow ? hn::BitCast(integers, hn::Add(hn::BitCast(shorts, dots), pairs))
                          : hn::Add(dots, widen_pairs(hn::BitCast(integers, pairs)));
    }
  }

  static HWY_INLINE Vector end(Integers dots, Integers start) {
    return hn::ConvertTo(floats, stays_narrow ? hn::Add(widen_pairs(dots), start) : dots);
  }

  static HWY_INLINE Integers widen_pairs(Integers pairs) {
    return hn::WidenMulPairwiseAdd(integers, hn::BitCast(shorts, pairs), hn::Set(shorts, 1));
  }
};

// Keeps GCC from reordering a block's integer sums, for which it would run out of registers.
HWY_INLINE void settle([[maybe_unused]] Integers& dots) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2
  asm volatile("" : "+v"(dots.raw));
#endif
}

struct BlockProduct {
  const std::byte* operands;
  int64_t operand_stride_bytes;
  const std::byte* strips;
  int64_t strip_bytes;
  float* sums;

  BlockProduct from(int64_t row, int64_t strip) const {
    return {operands + (row * operand_stride_bytes), operand_stride_bytes,
            strips + (strip * strip_bytes), strip_bytes,
            sums + (row * panel_rows) + (strip * strip_rows)};
  }
};

template <WeightFormat Format, int Block, int Rows, int Vectors>
HWY_INLINE void add_block(const BlockProduct& at, Vector (&sums)[Rows][Vectors]) {
  constexpr int64_t ahead_bytes = 512;
  const auto word = [&](int row, size_t offset) HWY_ATTR {
    return word_at(at.from(row, 0).operands + (Block * sizeof(OperandBlock)) + offset);
  };
  const auto strip_of = [&](int vector) { return at.from(0, vector / strip_vectors).strips; };

  Integers dots[Rows][Vectors];
#pragma GCC unroll 16
  for (int index = 0; index < Rows * Vectors; ++index) {
    dots[index / Vectors][index % Vectors] =
        Dots<Format>::begin(word(index / Vectors, offsetof(OperandBlock, start)));
  }
#pragma GCC unroll 8
  for (int quad = 0; quad < block_quads; ++quad) {
    Bytes codes[Vectors];
#pragma GCC unroll 8
    for (int vector = 0; vector < Vectors; ++vector) {
      if (vector % strip_vectors == 0 && quad < code_bits(Format)) {
        hwy::Prefetch(strip_of(vector) + ahead_bytes +
                      (((Block * code_bits(Format)) + quad) * line_bytes));
      }
      codes[vector] = load_codes<Format>(
          strip_of(vector) + (vector % strip_vectors * lanes * lane_bytes), Block, quad);
    }
#pragma GCC unroll 16
    for (int index = 0; index < Rows * Vectors; ++index) {
      Integers& own = dots[index / Vectors][index % Vectors];
      own =
          Dots<Format>::add(own, codes[index % Vectors], word(index / Vectors, quad * lane_bytes));
      settle(own);
    }
  }

#pragma GCC unroll 8
  for (int vector = 0; vector < Vectors; ++vector) {
    const auto* stored =
        reinterpret_cast<const hwy::float16_t*>(strip_of(vector) + scale_offset_bytes(Format));
    const Vector scales = load(stored + (Block * strip_rows) + (vector % strip_vectors * lanes));
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      const Vector scale = hn::BitCast(floats, word(row, offsetof(OperandBlock, scale)));
      sums[row][vector] =
          hn::MulAdd(Dots<Format>::end(dots[row][vector], word(row, offsetof(OperandBlock, start))),
                     hn::Mul(scales, scale), sums[row][vector]);
    }
  }
}

template <WeightFormat Format, int Rows, int Strips>
HWY_NOINLINE void multiply_tile(BlockProduct at) {
  constexpr int vectors = Strips * strip_vectors;
  Vector sums[Rows][vectors];
#pragma GCC unroll 16
  for (int index = 0; index < Rows * vectors; ++index) {
    sums[index / vectors][index % vectors] = splat(0);
  }
  for (const std::byte* end = at.strips + at.strip_bytes; at.strips < end;) {
    add_block<Format, 0>(at, sums);
    HWY_FENCE;
    add_block<Format, 1>(at, sums);
    at.strips += group_bytes(Format);
    at.operands += 2 * sizeof(OperandBlock);
  }
#pragma GCC unroll 16
  for (int index = 0; index < Rows * vectors; ++index) {
    store(sums[index / vectors][index % vectors],
          at.sums + (index / vectors * panel_rows) + (index % vectors * lanes));
  }
}

// Each sum takes two registers: its block's integers, and the scaled total.
constexpr int most_sums = std::max<int>(4, 3 * lanes / 4);

template <WeightFormat Format, int Rows = most_sums / std::max(strip_vectors, 2)>
void multiply_panel(const BlockProduct& product, int64_t rows, int64_t strips) {
  constexpr int wide = std::bit_floor<unsigned>(
      std::min<int>(panel_rows / strip_rows, most_sums / Rows / strip_vectors));
  const int64_t tiled_rows = rows / Rows * Rows;
  for (int64_t strip = 0; strip < strips;) {
    const bool is_wide = strip + wide <= strips;
    for (int64_t row = 0; row < tiled_rows; row += Rows) {
      (is_wide ? multiply_tile<Format, Rows, wide>
               : multiply_tile<Format, Rows, 1>)(product.from(row, strip));
    }
    strip += is_wide ? wide : 1;
  }
  if constexpr (Rows > 1) {
    if (tiled_rows == rows) return;
    multiply_panel<Format, std::bit_floor<unsigned>(Rows - 1)>(product.from(tiled_rows, 0),
                                                               rows - tiled_rows, strips);
  }
}

void project(const Linear& kernel, const Tensor& operands, Range tokens, Range outputs) {
  const MatrixShape shape = kernel.weights.shape;
  auto* multiply = multiply_panel<WeightFormat::q8>;
  if (shape.format == WeightFormat::q6) multiply = multiply_panel<WeightFormat::q6>;
  if (shape.format == WeightFormat::q4) multiply = multiply_panel<WeightFormat::q4>;
  project_panels(kernel, tokens, outputs, [&](Range strips, float* sums) {
    multiply(
        {operands.row(tokens.begin), operands.stride_bytes(),
         kernel.weights.data + (strips.begin * shape.strip_bytes()), shape.strip_bytes(), sums},
        tokens.size(), strips.size());
  });
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardlm {

void quantize_operands(Isa isa, WeightFormat format, const Tensor& operands) {
  SHARDLM_BUILT_FOR(isa, quantize_all)(format, operands);
}

void project_quantized(Isa isa, const Linear& kernel, const Tensor& operands, Range tokens,
                       Range outputs) {
  SHARDLM_BUILT_FOR(isa, project)(kernel, operands, tokens, outputs);
}

}  // namespace shardlm
#endif
