// The integer dot products of one part of a block: 16 columns, for a row of weights in each lane.
#if defined(SHARDLM_CPU_QUANTIZED_DOTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_QUANTIZED_DOTS_INL_H
#undef SHARDLM_CPU_QUANTIZED_DOTS_INL_H
#else
#define SHARDLM_CPU_QUANTIZED_DOTS_INL_H
#endif

#include "device/cpu/quantized/blocks.h"
#include "device/cpu/quantized/mixing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

HWY_INLINE Integers load_line(const std::byte* lines, int64_t line) {
  return hn::Load(integers, reinterpret_cast<const int32_t*>(lines + (line * line_bytes)));
}

HWY_INLINE Integers each_byte(uint8_t value) {
  return hn::BitCast(integers, hn::Set(bytes, value));
}

// A quad's codes as they are stored, one in each byte.
template <WeightFormat Format>
HWY_INLINE Integers load_codes(const std::byte* part, int quad) {
  if constexpr (Format == WeightFormat::q8) {
    return load_line(part, quad);
  } else if constexpr (Format == WeightFormat::q6) {
    if (quad < 3) return hn::And(load_line(part, quad), each_byte(0x3F));
    const Integers low = hn::And(hn::ShiftRight<6>(load_line(part, 0)), each_byte(0x03));
    return hn::OrAnd(hn::OrAnd(low, hn::ShiftRight<4>(load_line(part, 1)), each_byte(0x0C)),
                     hn::ShiftRight<2>(load_line(part, 2)), each_byte(0x30));
  } else {
    const Integers line = load_line(part, quad % 2);
    return hn::And(quad < 2 ? line : hn::ShiftRight<4>(line), each_byte(0x0F));
  }
}

// The four bits of a part's factor, at the top of each lane.
HWY_INLINE Integers load_factor_bits(const std::byte* block, uint64_t part) {
  const auto place = static_cast<int>(part % parts_per_factor_line);
  const Integers line = load_line(block, static_cast<int64_t>(1 + (part / parts_per_factor_line)));
  return hn::ShiftLeftSame(line, 28 - (4 * place));
}

// factor_of() in both halves of each lane.
HWY_INLINE auto factor_pairs(Integers bits) {
  return hn::Xor(hn::ShiftRight<12>(hn::DupOdd(hn::BitCast(shorts, bits))), hn::Set(shorts, 8));
}

// Turns q4's codes into those of q8. No byte leaves 0 to 255, so two can go in one short.
struct Widener {
  hn::Vec<decltype(shorts)> factors;
  hn::Vec<decltype(shorts)> offsets;

  static HWY_INLINE Widener of(const std::byte* block, int64_t part) {
    const auto factors = factor_pairs(load_factor_bits(block, part));
    const auto zero = hn::BitCast(shorts, each_byte(zero_code(WeightFormat::q4)));
    return {factors, hn::Sub(hn::BitCast(shorts, each_byte(zero_code(WeightFormat::q8))),
                             hn::Mul(factors, zero))};
  }

  HWY_INLINE Integers operator()(Integers codes) const {
    return hn::BitCast(integers, hn::Add(hn::Mul(hn::BitCast(shorts, codes), factors), offsets));
  }
};

// Keeps GCC from reordering integer sums, for which it would run out of registers.
template <class Sums>
HWY_INLINE void settle([[maybe_unused]] Sums& sums) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2
  asm volatile("" : "+v"(sums.raw));
#endif
}

HWY_INLINE auto quad_of(const OperandBlock& operands, int64_t part, int quad) {
  int32_t word = 0;
  hwy::CopyBytes<lane_bytes>(operands.levels.data() + (part * part_columns) + (quad * lane_bytes),
                             &word);
  return hn::BitCast(signed_bytes, hn::Set(integers, word));
}

HWY_INLINE auto pair_products(Integers codes, hn::Vec<decltype(signed_bytes)> levels) {
  return hn::SatWidenMulPairwiseAdd(shorts, hn::BitCast(bytes, codes), levels);
}

// Where a part's codes are, for the lanes of each vector of a tile.
struct PartPlace {
  const std::byte* blocks;
  const std::byte* codes;
  int64_t strip_bytes;
  int64_t part;

  HWY_INLINE int64_t offset(int vector) const {
    constexpr int per_strip = strip_rows / lanes;
    return (vector / per_strip * strip_bytes) + (vector % per_strip * lanes * lane_bytes);
  }

  HWY_INLINE void advance(WeightFormat format) {
    ++part;
    codes += part_lines(format) * line_bytes;
  }
};

// Without quad sums, a whole part of q4 is summed in the two halves of a lane.
HWY_INLINE Integers add_q4_quad(Integers sums, Integers codes,
                                hn::Vec<decltype(signed_bytes)> levels) {
  if constexpr (has_quad_sums) {
    return hn::SumOfMulQuadAccumulate(integers, hn::BitCast(bytes, codes), levels, sums);
  } else {
    return hn::BitCast(integers, hn::Add(hn::BitCast(shorts, sums), pair_products(codes, levels)));
  }
}

HWY_INLINE Integers times_factors(Integers sums, Integers factor_bits) {
  if constexpr (has_quad_sums) {
    return hn::Mul(sums, hn::Xor(hn::ShiftRight<28>(factor_bits), hn::Set(integers, 8)));
  } else {
    return hn::WidenMulPairwiseAdd(integers, hn::BitCast(shorts, sums), factor_pairs(factor_bits));
  }
}

template <int Rows, int Vectors>
HWY_INLINE void add_factored_part(const PartPlace& at, const OperandBlock* operands,
                                  Integers (&dots)[Rows][Vectors]) {
  Integers sums[Rows][Vectors];
#pragma GCC unroll 4
  for (int quad = 0; quad < part_quads; ++quad) {
    Integers codes[Vectors];
#pragma GCC unroll 8
    for (int vector = 0; vector < Vectors; ++vector) {
      codes[vector] = load_codes<WeightFormat::q4>(at.codes + at.offset(vector), quad);
    }
#pragma GCC unroll 32
    for (int index = 0; index < Rows * Vectors; ++index) {
      const OperandBlock& row = operands[index / Vectors];
      Integers& own = sums[index / Vectors][index % Vectors];
      if (quad == 0) own = hn::Set(integers, row.part_starts[at.part]);
      own = add_q4_quad(own, codes[index % Vectors], quad_of(row, at.part, quad));
      settle(own);
    }
  }
#pragma GCC unroll 8
  for (int vector = 0; vector < Vectors; ++vector) {
    const Integers bits = load_factor_bits(at.blocks + at.offset(vector), at.part);
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      dots[row][vector] = hn::Add(dots[row][vector], times_factors(sums[row][vector], bits));
    }
  }
}

template <WeightFormat Format>
HWY_INLINE Integers add_quad(Integers dots, Integers codes,
                             hn::Vec<decltype(signed_bytes)> levels) {
  if constexpr (has_quad_sums) {
    return hn::SumOfMulQuadAccumulate(integers, hn::BitCast(bytes, codes), levels, dots);
  } else {
    // Pairs have no room for q8's codes, so the weights lend their signs to the input.
    if constexpr (Format == WeightFormat::q8) {
      const auto weights =
          hn::Sub(hn::BitCast(signed_bytes, codes), hn::Set(signed_bytes, zero_code(Format)));
      levels = hn::IfNegativeThenNegOrUndefIfZero(weights, levels);
      codes = hn::BitCast(integers, hn::Abs(weights));
    }
    return hn::Add(
        dots, hn::WidenMulPairwiseAdd(integers, pair_products(codes, levels), hn::Set(shorts, 1)));
  }
}

template <WeightFormat Format, int Rows, int Vectors>
HWY_INLINE void add_part(const PartPlace& at, const OperandBlock* operands,
                         Integers (&dots)[Rows][Vectors]) {
#pragma GCC unroll 4
  for (int quad = 0; quad < part_quads; ++quad) {
    Integers codes[Vectors];
#pragma GCC unroll 8
    for (int vector = 0; vector < Vectors; ++vector) {
      codes[vector] = load_codes<Format>(at.codes + at.offset(vector), quad);
    }
#pragma GCC unroll 32
    for (int index = 0; index < Rows * Vectors; ++index) {
      Integers& own = dots[index / Vectors][index % Vectors];
      own = add_quad<Format>(own, codes[index % Vectors],
                             quad_of(operands[index / Vectors], at.part, quad));
      settle(own);
    }
  }
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
