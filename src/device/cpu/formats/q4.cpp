// The format q4. A part has two lines, with the third and fourth quads in the high halves, and a
// factor of its own.
#include <algorithm>
#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/formats/q4.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/formats/block_format-inl.h"
#include "device/cpu/formats/q4_held_codes-inl.h"
#include "device/cpu/formats/q4_widening-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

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

template <bool Dots>
void sum_parts(OperandBlock& block, int64_t parts) {
  const hn::FixedTag<uint8_t, part_columns> part_bytes;
  const hn::Repartition<uint64_t, decltype(part_bytes)> halves;
  for (int64_t part = 0; part < parts; ++part) {
    const auto levels =
        hn::LoadU(part_bytes, reinterpret_cast<const uint8_t*>(&block.levels[part * part_columns]));
    const auto raised =
        hn::ReduceSum(halves, hn::SumsOf8(hn::Xor(levels, hn::Set(part_bytes, 128))));
    const auto sum = static_cast<int32_t>(static_cast<int64_t>(raised) - (128 * part_columns));
    const int32_t start = -zero_code(WeightFormat::q4) * sum;
    // Without dots, it is the first of two halves.
    block.part_starts[part] = Dots ? start : static_cast<uint16_t>(start);
  }
}

// Without dots, a whole part of q4 is summed in the two halves of a lane.
template <bool Dots>
HWY_INLINE Integers add_q4_quad(Integers sums, Integers codes, SignedBytes levels) {
  if constexpr (Dots) {
    return add_dots(sums, codes, levels);
  } else {
    return hn::BitCast(integers, hn::Add(hn::BitCast(shorts, sums), pair_products(codes, levels)));
  }
}

template <bool Dots>
HWY_INLINE Integers times_factors(Integers sums, Integers factor_bits) {
  if constexpr (Dots) {
    return hn::Mul(sums, hn::Xor(hn::ShiftRight<28>(factor_bits), hn::Set(integers, 8)));
  } else {
    return hn::WidenMulPairwiseAdd(integers, hn::BitCast(shorts, sums), factor_pairs(factor_bits));
  }
}

// Below these, preparing a block costs more than it saves.
constexpr int64_t least_held_tokens = 12;
constexpr int64_t least_widening_tokens = 7;

template <bool Dots>
struct Q4 : BlockFormat<Q4<Dots>, WeightFormat::q4, Dots> {
  static constexpr bool can_widen = Dots && lanes == strip_rows;

  static uint32_t line_of(const uint32_t* quads, int line) {
    return quads[line] | (quads[line + 2] << 4);
  }

  static int code_of(const auto& byte, int64_t quad) {
    return (byte(quad % 2) >> (quad / 2 * 4)) & 15;
  }

  static HWY_INLINE Integers load_codes(const std::byte* part, int quad) {
    return load_nibbles(part, quad);
  }

  static HWY_INLINE Vector load_factors(const std::byte* block, int64_t part) {
    const Integers pairs = hn::BitCast(integers, factor_pairs(load_factor_bits(block, part)));
    return hn::ConvertTo(floats, hn::ShiftRight<16>(pairs));
  }

  static void round(float* mixed, int64_t columns, float size, RoundedBlock& block) {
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
      block.factor_bits[part / parts_per_factor_line] |= bits
                                                         << (4 * (part % parts_per_factor_line));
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

  // A widened block starts as one of q8 does, and any other at each part.
  static void make_operands(const Linear& kernel, Range tokens, Operands operands) {
    const bool only_widens =
        can_widen && operands.tokens >= least_widening_tokens && !operands.will_be_gathered;
    make_block_operands(kernel, tokens, operands, can_widen ? zero_code(WeightFormat::q8) : 0,
                        only_widens ? nullptr : sum_parts<Dots>);
  }

  static HWY_INLINE int32_t start_of(const OperandBlock& /*operands*/) { return 0; }

  template <int Rows, int Vectors>
  static HWY_INLINE void add_part(const PartPlace& at, const OperandBlock* operands,
                                  Integers (&dots)[Rows][Vectors]) {
    Integers sums[Rows][Vectors];
#pragma GCC unroll 4
    for (int quad = 0; quad < part_quads; ++quad) {
      Integers codes[Vectors];
#pragma GCC unroll 8
      for (int vector = 0; vector < Vectors; ++vector) {
        codes[vector] = load_nibbles(at.codes + at.offset(vector), quad);
      }
#pragma GCC unroll 32
      for (int index = 0; index < Rows * Vectors; ++index) {
        const OperandBlock& row = operands[index / Vectors];
        Integers& own = sums[index / Vectors][index % Vectors];
        if (quad == 0) own = splat_lane(&row.part_starts[at.part]);
        own = add_q4_quad<Dots>(own, codes[index % Vectors], quad_of(row, at.part, quad));
        settle(own);
      }
    }
#pragma GCC unroll 8
    for (int vector = 0; vector < Vectors; ++vector) {
      const Integers bits = load_factor_bits(at.blocks + at.offset(vector), at.part);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        dots[row][vector] =
            hn::Add(dots[row][vector], times_factors<Dots>(sums[row][vector], bits));
      }
    }
  }

  template <class LookAhead>
  static HWY_INLINE void multiply(const BlockProduct& product, int64_t rows, int64_t strips,
                                  Operands operands, const LookAhead& look_ahead) {
    if constexpr (can_widen) {
      if (operands.tokens >= least_widening_tokens) {
        Lookahead ahead = look_ahead(Q4::fetches_in_tiles(product, rows, strips, tile_vectors));
        return multiply_widened(product, rows, strips, ahead);
      }
    } else if constexpr (!Dots) {
      if (rows >= least_held_tokens) {
        Lookahead ahead = look_ahead(fetches_with_held_codes(rows, product.parts));
        return multiply_with_held_codes(product, rows, strips, ahead);
      }
    }
    Q4::BlockFormat::multiply(product, rows, strips, operands, look_ahead);
  }
};

}  // namespace

FormatKernels format_kernels(FormatTag<WeightFormat::q4> /*format*/, bool has_dots) {
  return kernels_with<Q4>(has_dots);
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
