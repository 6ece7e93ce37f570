// A block of q4 times many tokens, without dots. A part's codes stay in registers while the
// tokens pass, so they are decoded once, and the dot products wait in the first-level cache.
#include "device/cpu/formats/q4_codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

// Their dot products take a quarter of the first-level cache.
constexpr int64_t most_passing_tokens = 130;

// The tokens' levels plus 128. With the input as the unsigned side, what cancels the offset is the
// same for all tokens, which spares an addition for each.
struct RaisedLevels {
  HWY_ALIGN int32_t quads[block_parts][most_passing_tokens][part_quads];

  HWY_INLINE void fill(const OperandBlock* operands, int64_t tokens, int64_t parts) {
    const hn::FixedTag<int32_t, part_quads> whole_part;
    const hn::Repartition<int8_t, decltype(whole_part)> part_bytes;
    for (int64_t token = 0; token < tokens; ++token) {
      for (int64_t part = 0; part < parts; ++part) {
        const auto levels = hn::LoadU(part_bytes, &operands[token].levels[part * part_columns]);
        hn::Store(hn::BitCast(whole_part, hn::Xor(levels, hn::SignBit(part_bytes))), whole_part,
                  quads[part][token]);
      }
    }
  }
};

struct HeldPart {
  SignedBytes codes[part_quads][narrow_vectors];
  Shorts factors[narrow_vectors];

  HWY_INLINE explicit HeldPart(const PartPlace& at) {
    const auto zero = hn::Set(signed_bytes, zero_code(WeightFormat::q4));
#pragma GCC unroll 2
    for (int vector = 0; vector < narrow_vectors; ++vector) {
      factors[vector] = factor_pairs(load_factor_bits(at.blocks + at.offset(vector), at.part));
#pragma GCC unroll 4
      for (int quad = 0; quad < part_quads; ++quad) {
        const Integers stored = load_nibbles(at.codes + at.offset(vector), quad);
        codes[quad][vector] = hn::Sub(hn::BitCast(signed_bytes, stored), zero);
      }
    }
  }

  // A half of a lane sums 8 products of at most 255 x 8, so it cannot overflow.
  HWY_INLINE void add_products(const int32_t* quads, Integers (&dots)[narrow_vectors]) const {
    Shorts sums[narrow_vectors];
#pragma GCC unroll 4
    for (int quad = 0; quad < part_quads; ++quad) {
      const Integers levels = hn::Set(integers, quads[quad]);
#pragma GCC unroll 2
      for (int vector = 0; vector < narrow_vectors; ++vector) {
        const auto pairs = pair_products(levels, codes[quad][vector]);
        sums[vector] = quad == 0 ? pairs : hn::Add(sums[vector], pairs);
      }
    }
#pragma GCC unroll 2
    for (int vector = 0; vector < narrow_vectors; ++vector) {
      dots[vector] =
          hn::Add(dots[vector], hn::WidenMulPairwiseAdd(integers, sums[vector], factors[vector]));
    }
  }
};

constexpr int64_t fetches_with_held_codes(int64_t tokens, int64_t parts) {
  return divide_up(tokens, most_passing_tokens) * (panel_rows / narrow_rows) * parts;
}

HWY_NOINLINE inline void multiply_with_held_codes(const BlockProduct& product, int64_t tokens,
                                                  int64_t strips, Lookahead& lookahead) {
  constexpr auto raised = static_cast<int32_t>(0x80808080U);
  constexpr int32_t raised_zeros[part_quads]{raised, raised, raised, raised};
  const int64_t passes = divide_up(tokens, most_passing_tokens);
  for (int64_t pass = 0; pass < passes; ++pass) {
    const int64_t first = tokens * pass / passes;
    const int64_t count = (tokens * (pass + 1) / passes) - first;
    RaisedLevels levels;
    levels.fill(product.operands + first, count, product.parts);
    for (int64_t row = 0; row < strips * strip_rows; row += narrow_rows) {
      Integers offsets[narrow_vectors];
      std::fill_n(offsets, narrow_vectors, hn::Zero(integers));
      Integers dots[most_passing_tokens][1][narrow_vectors];
      hwy::ZeroBytes(dots, count * sizeof(dots[0]));
      PartPlace at = product.place<WeightFormat::q4>(row);
      for (; at.part < product.parts; at.advance<WeightFormat::q4>()) {
        lookahead.fetch();
        const HeldPart held(at);
        held.add_products(raised_zeros, offsets);
#pragma GCC unroll 2
        for (int64_t token = 0; token < count; ++token) {
          held.add_products(levels.quads[at.part][token], dots[token][0]);
        }
      }
      for (int64_t token = 0; token < count; ++token) {
        for (int vector = 0; vector < narrow_vectors; ++vector) {
          dots[token][0][vector] = hn::Sub(dots[token][0][vector], offsets[vector]);
        }
        add_scaled(product, at, first + token, row, dots[token]);
      }
    }
  }
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
