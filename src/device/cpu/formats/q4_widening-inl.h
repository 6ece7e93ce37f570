// A block of q4 times many tokens, with dots. It pays to turn the block into q8 once.
#include "device/cpu/formats/q4_codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

// Turns q4's codes into those of q8. No byte leaves 0 to 255, so two can go in one short.
struct Widener {
  Shorts factors;
  Shorts offsets;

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

constexpr int64_t wide_bytes = block_bytes(WeightFormat::q8);
// A piece that widens has at least this many.
constexpr int widening_rows = 4;

// Multiplies the first rows by a block of q4, and leaves that block at `wide` in q8's form. So
// widening takes the ports that the products leave idle.
template <int Strips>
static HWY_NOINLINE void widen_in_tile(const BlockProduct& product, int64_t strip, std::byte* wide,
                                       Lookahead& lookahead) {
  const OperandBlock* operands = product.operands;
  const int64_t parts = product.parts;
  PartPlace at = product.place<WeightFormat::q4>(strip * strip_rows);
  const std::byte* blocks = at.blocks;
  const auto keep = [&](Integers values, int vector, int64_t line) HWY_ATTR {
    std::byte* target = wide + ((strip + vector) * wide_bytes) + (line * line_bytes);
    hn::Store(values, integers, reinterpret_cast<int32_t*>(target));
  };

  Lookahead ahead = lookahead;
  Integers dots[widening_rows][Strips];
#pragma GCC unroll 32
  for (int index = 0; index < widening_rows * Strips; ++index) {
    dots[index / Strips][index % Strips] = hn::Set(integers, operands[index / Strips].start);
    if (index < Strips) keep(load_line(blocks + at.offset(index), 0), index, 0);
  }
  for (; at.part < parts; at.advance<WeightFormat::q4>()) {
    ahead.fetch();
#pragma GCC unroll 4
    for (int vector = 0; vector < Strips; ++vector) {
      const Widener widen = Widener::of(blocks + at.offset(vector), at.part);
#pragma GCC unroll 4
      for (int quad = 0; quad < part_quads; ++quad) {
        const Integers codes = widen(load_nibbles(at.codes + at.offset(vector), quad));
        keep(codes, vector, 1 + (at.part * part_quads) + quad);
#pragma GCC unroll 4
        for (int row = 0; row < widening_rows; ++row) {
          Integers& own = dots[row][vector];
          own = add_dots(own, codes, quad_of(operands[row], at.part, quad));
          settle(own);
        }
      }
    }
  }
  add_scaled(product, at, 0, strip * strip_rows, dots);
  lookahead.catch_up_with(ahead);
}

// Only where a vector is a whole line.
[[maybe_unused]] static void multiply_widened(const BlockProduct& product, int64_t rows,
                                              int64_t strips, Lookahead& lookahead) {
  HWY_ALIGN_MAX std::byte wide[panel_strips * wide_bytes];
  if (strips == panel_strips) {
    widen_in_tile<panel_strips>(product, 0, wide, lookahead);
  } else {
    for (int64_t strip = 0; strip < strips; ++strip) {
      widen_in_tile<1>(product, strip, wide, lookahead);
    }
  }
  multiply_q8_block(
      {product.operands, wide, wide_bytes, product.parts, product.sums, product.is_first},
      {widening_rows, rows}, strips, lookahead);
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
