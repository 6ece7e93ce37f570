// A block of q8 times many tokens, without dots, by Winograd's inner product (1968):
//
//   w0 x0 + w1 x1 = (w0 + x1) (w1 + x0) - w0 w1 - x0 x1
//
// The last two terms are summed once for each row and token. So half of the multiplications become
// additions, for which a core has more ports. In integers the result is exact.
#include "device/cpu/formats/block_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

constexpr int winograd_rows = 8 / narrow_vectors;
constexpr int64_t block_quads = block_columns / 4;
// So many tokens' levels stay in the first-level cache beside those of a tile's weights.
constexpr int64_t winograd_tokens = 24;

// Each lane's quad of levels, as two pairs of shorts.
struct SplitQuads {
  Shorts even;
  Shorts odd;

  static HWY_INLINE SplitQuads of(SignedBytes levels) {
    return {hn::PromoteEvenTo(shorts, levels), hn::PromoteOddTo(shorts, levels)};
  }

  HWY_INLINE Integers product() const { return hn::WidenMulPairwiseAdd(integers, even, odd); }
};

struct SplitWeights {
  SplitQuads quads[block_quads][narrow_vectors];
  // Less the sum of w0 w1.
  Integers starts[narrow_vectors];

  HWY_INLINE void fill(const PartPlace& at, int64_t count) {
    const auto zero = hn::Set(signed_bytes, zero_code(WeightFormat::q8));
    for (int vector = 0; vector < narrow_vectors; ++vector) {
      Integers start = hn::Zero(integers);
      for (int64_t quad = 0; quad < count; ++quad) {
        const auto codes = hn::BitCast(signed_bytes, load_line(at.codes + at.offset(vector), quad));
        const SplitQuads split = SplitQuads::of(hn::Sub(codes, zero));
        quads[quad][vector] = split;
        start = hn::Sub(start, split.product());
      }
      starts[vector] = start;
    }
  }
};

struct SplitToken {
  HWY_ALIGN int32_t even[block_quads];
  HWY_ALIGN int32_t odd[block_quads];
  // Less the sum of x0 x1.
  int32_t start;

  HWY_INLINE void fill(const OperandBlock& operands, int64_t count) {
    Integers sum = hn::Zero(integers);
    for (int64_t quad = 0; quad < count; quad += lanes) {
      const SplitQuads split = SplitQuads::of(hn::LoadU(signed_bytes, &operands.levels[4 * quad]));
      hn::Store(hn::BitCast(integers, split.even), integers, even + quad);
      hn::Store(hn::BitCast(integers, split.odd), integers, odd + quad);
      sum = hn::Add(sum, split.product());
    }
    start = -hn::ReduceSum(integers, sum);
  }
};

HWY_INLINE void multiply_split(const SplitWeights& weights, const SplitToken* tokens, int64_t quads,
                               Integers (&dots)[winograd_rows][narrow_vectors]) {
#pragma GCC unroll 8
  for (int index = 0; index < winograd_rows * narrow_vectors; ++index) {
    dots[index / narrow_vectors][index % narrow_vectors] =
        hn::Add(weights.starts[index % narrow_vectors],
                hn::Set(integers, tokens[index / narrow_vectors].start));
  }
  for (int64_t quad = 0; quad < quads; ++quad) {
    SplitQuads held[narrow_vectors];
#pragma GCC unroll 2
    for (int vector = 0; vector < narrow_vectors; ++vector) {
      held[vector] = weights.quads[quad][vector];
      settle(held[vector].even);
      settle(held[vector].odd);
    }
#pragma GCC unroll 8
    for (int row = 0; row < winograd_rows; ++row) {
      const auto even = hn::BitCast(shorts, hn::Set(integers, tokens[row].even[quad]));
      const auto odd = hn::BitCast(shorts, hn::Set(integers, tokens[row].odd[quad]));
#pragma GCC unroll 2
      for (int vector = 0; vector < narrow_vectors; ++vector) {
        const SplitQuads crossed{hn::Add(held[vector].even, odd), hn::Add(held[vector].odd, even)};
        dots[row][vector] = hn::Add(dots[row][vector], crossed.product());
      }
    }
  }
}

constexpr int64_t fetches_by_winograd(int64_t tokens) {
  return tokens / winograd_rows * (panel_rows / narrow_rows);
}

// `tokens` is a multiple of winograd_rows.
[[maybe_unused]] static HWY_NOINLINE void multiply_by_winograd(const BlockProduct& product,
                                                               int64_t tokens, int64_t strips,
                                                               Lookahead& lookahead) {
  const int64_t quads = product.parts * part_quads;
  const int64_t rows = strips * strip_rows;
  SplitWeights weights[panel_rows / narrow_rows];
  SplitToken split[winograd_tokens];
  for (int64_t first = 0; first < tokens; first += winograd_tokens) {
    const int64_t count = std::min(winograd_tokens, tokens - first);
    for (int64_t token = 0; token < count; ++token) {
      split[token].fill(product.operands[first + token], quads);
    }
    for (int64_t row = 0; row < rows; row += narrow_rows) {
      const PartPlace at = product.place<WeightFormat::q8>(row);
      SplitWeights& own = weights[row / narrow_rows];
      if (first == 0) own.fill(at, quads);
      for (int64_t token = 0; token < count; token += winograd_rows) {
        lookahead.fetch();
        Integers dots[winograd_rows][narrow_vectors];
        multiply_split(own, split + token, quads, dots);
        add_scaled(product, at, first + token, row, dots);
      }
    }
  }
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
