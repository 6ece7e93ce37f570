// The format q8. A part has four lines, one for each quad.
#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/formats/q8.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/formats/block_format-inl.h"
#include "device/cpu/formats/q8_winograd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

// Below this, preparing a block costs more than it saves.
constexpr int64_t least_winograd_tokens = 32;

template <bool Dots>
struct Q8 : BlockFormat<Q8<Dots>, WeightFormat::q8, Dots> {
  // With dots there is nothing to decode.
  static constexpr int most_dots = Dots ? tile_vectors : Q8::BlockFormat::most_dots;
  static constexpr int most_streamed_tokens = tile_rows;
  static constexpr bool is_signed = !Dots || dots_are_signed;

  static uint32_t line_of(const uint32_t* quads, int line) { return quads[line]; }
  static int code_of(const auto& byte, int64_t quad) { return byte(quad); }
  static HWY_INLINE Integers load_codes(const std::byte* part, int quad) {
    if constexpr (!is_signed) return load_line(part, quad);
    return hn::BitCast(integers, hn::Sub(hn::BitCast(signed_bytes, load_line(part, quad)),
                                         hn::Set(signed_bytes, zero_code(WeightFormat::q8))));
  }
  static HWY_INLINE Integers load_signed_codes(const std::byte* part, int quad) {
    return signed_codes(load_line(part, quad), zero_code(WeightFormat::q8));
  }
  static HWY_INLINE int32_t start_of(const OperandBlock& operands) {
    return is_signed ? 0 : operands.start;
  }

  template <int Rows, int Vectors>
  static HWY_INLINE void add_part(const PartPlace& at, const OperandBlock* operands,
                                  Integers (&dots)[Rows][Vectors]) {
    if constexpr (Dots) {
      Q8::BlockFormat::add_part(at, operands, dots);
    } else {
      constexpr int group = std::min(2, Vectors);
#pragma GCC unroll 32
      for (int index = 0; index < part_quads * Vectors; index += group) {
        const int quad = index / Vectors;
        const int first = index % Vectors;
        SignLender<group> weights;
#pragma GCC unroll 2
        for (int vector = 0; vector < group; ++vector) {
          weights.set(vector, load_codes(at.codes + at.offset(first + vector), quad));
        }
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) {
          weights.add_products(quad_of(operands[row], at.part, quad), &dots[row][first]);
        }
      }
    }
  }

  template <class LookAhead>
  static HWY_INLINE void multiply(const BlockProduct& product, int64_t rows, int64_t strips,
                                  Operands operands, const LookAhead& look_ahead) {
    if constexpr (!Dots) {
      if (rows >= least_winograd_tokens) {
        const int64_t tiled = rows - (rows % winograd_rows);
        Lookahead ahead = look_ahead(fetches_by_winograd(tiled));
        multiply_by_winograd(product, tiled, strips, ahead);
        return multiply_block<Q8>(product, {tiled, rows}, strips, ahead);
      }
    }
    Q8::BlockFormat::multiply(product, rows, strips, operands, look_ahead);
  }
};

}  // namespace

void multiply_q8_block(const BlockProduct& product, Range rows, int64_t strips,
                       Lookahead& lookahead) {
  if constexpr (may_have_dots) multiply_block<Q8<may_have_dots>>(product, rows, strips, lookahead);
}

FormatKernels format_kernels(FormatTag<WeightFormat::q8> /*format*/, bool has_dots) {
  return kernels_with<Q8>(has_dots);
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
