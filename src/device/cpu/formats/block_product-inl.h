// Multiplies a block of integer codes by some tokens, with a row of weights in each lane. A block's
// dot product is an exact integer, however it is reached; each lane scales and adds those from left
// to right.
#if defined(SHARDLM_CPU_FORMATS_BLOCK_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_FORMATS_BLOCK_PRODUCT_INL_H
#undef SHARDLM_CPU_FORMATS_BLOCK_PRODUCT_INL_H
#else
#define SHARDLM_CPU_FORMATS_BLOCK_PRODUCT_INL_H
#endif

#include <algorithm>
#include <bit>
#include <cstddef>

#include "device/cpu/formats/blocks.h"
#include "device/cpu/matmul/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

HWY_INLINE Integers load_line(const std::byte* lines, int64_t line) {
  return hn::Load(integers, reinterpret_cast<const int32_t*>(lines + (line * line_bytes)));
}

HWY_INLINE Integers each_byte(uint8_t value) {
  return hn::BitCast(integers, hn::Set(unsigned_bytes, value));
}

HWY_INLINE auto quad_of(const OperandBlock& operands, int64_t part, int quad) {
  return hn::BitCast(signed_bytes,
                     splat_lane(&operands.levels[(part * part_columns) + (quad * lane_bytes)]));
}

HWY_INLINE auto pair_products(Integers codes, SignedBytes levels) {
  return hn::SatWidenMulPairwiseAdd(shorts, hn::BitCast(unsigned_bytes, codes), levels);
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

  template <WeightFormat Format>
  HWY_INLINE void advance() {
    constexpr int64_t part_bytes = part_lines(Format) * line_bytes;
    ++part;
    codes += part_bytes;
  }
};

// Without dots, products are added in pairs that saturate at 16 bits, so a code has at most 7.
template <bool Dots>
HWY_INLINE Integers add_quad(Integers dots, Integers codes, SignedBytes levels) {
  if constexpr (Dots) {
    return add_dots(dots, codes, levels);
  } else {
    return hn::Add(
        dots, hn::WidenMulPairwiseAdd(integers, pair_products(codes, levels), hn::Set(shorts, 1)));
  }
}

// Without dots, pairs have no room for codes of 8 bits, so the weights lend their signs to the
// input.
template <int Vectors>
struct SignLender {
  SignedBytes weights[Vectors];
  Integers sizes[Vectors];

  HWY_INLINE void set(int vector, Integers codes) {
    weights[vector] = hn::BitCast(signed_bytes, codes);
    sizes[vector] = hn::BitCast(integers, hn::Abs(weights[vector]));
  }

  // Zen is fastest if each operation is done for both vectors before the next.
  HWY_INLINE void add_products(SignedBytes levels, Integers* dots, bool is_first = false) const {
    SignedBytes turned[Vectors];
    Shorts pairs[Vectors];
    Integers terms[Vectors];
#pragma GCC unroll 8
    for (int step = 0; step < 4 * Vectors; ++step) {
      const int at = step % Vectors;
      if (step < Vectors) {
        settle(turned[at] = hn::IfNegativeThenNegOrUndefIfZero(weights[at], levels));
      } else if (step < 2 * Vectors) {
        settle(pairs[at] = pair_products(sizes[at], turned[at]));
      } else if (step < 3 * Vectors) {
        settle(terms[at] = hn::WidenMulPairwiseAdd(integers, pairs[at], hn::Set(shorts, 1)));
      } else if (is_first) {
        dots[at] = terms[at];
      } else {
        add_in_place(dots[at], terms[at]);
      }
    }
  }
};

// One block of some strips, times some tokens.
struct BlockProduct {
  const OperandBlock* operands;
  const std::byte* blocks;
  int64_t strip_bytes;
  int64_t parts;
  float* sums;
  bool is_first;

  // The first part, for a tile whose lanes start at this row of the panel.
  template <WeightFormat Format>
  HWY_INLINE PartPlace place(int64_t weight_row) const {
    const std::byte* first =
        blocks + (weight_row / strip_rows * strip_bytes) + (weight_row % strip_rows * lane_bytes);
    return {first, first + header_bytes(Format, parts), strip_bytes, 0};
  }
};

// A tile within one strip that leaves 16 registers room for its weights.
constexpr int narrow_vectors = std::min(2, strip_vectors);
constexpr int64_t narrow_rows = narrow_vectors * lanes;

// Adds a tile's dot products to the sums, from this token and row of the panel on.
template <int Rows, int Vectors>
HWY_INLINE void add_scaled(const BlockProduct& product, const PartPlace& at, int64_t token,
                           int64_t weight_row, const Integers (&dots)[Rows][Vectors]) {
  HWY_ALIGN static constexpr float zeros[Rows * panel_rows]{};
  const OperandBlock* operands = product.operands + token;
  float* sums = product.sums + (token * panel_rows) + weight_row;
  const float* earlier = product.is_first ? zeros : sums;
  Vector scales[Vectors];
#pragma GCC unroll 8
  for (int vector = 0; vector < Vectors; ++vector) {
    scales[vector] = hn::BitCast(floats, load_line(at.blocks + at.offset(vector), 0));
  }
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    const Vector input_scale = splat(operands[row].scale);
#pragma GCC unroll 8
    for (int vector = 0; vector < Vectors; ++vector) {
      const int64_t index = (row * panel_rows) + (vector * lanes);
      store(hn::MulAdd(hn::ConvertTo(floats, dots[row][vector]),
                       hn::Mul(scales[vector], input_scale), load(earlier + index)),
            sums + index);
    }
  }
}

// Takes whole tiles of rows, from one strip on. `Codec` is a BlockFormat.
template <class Codec, int Rows, int Strips>
HWY_NOINLINE void multiply_tiles(const BlockProduct& product, Range rows, int64_t strip,
                                 Lookahead& lookahead) {
  constexpr int vectors = Strips * strip_vectors;
  const int64_t parts = product.parts;
  const PartPlace first = product.place<Codec::format>(strip * strip_rows);
  Lookahead ahead = lookahead;
  for (int64_t row = rows.begin; row < rows.end; row += Rows) {
    const OperandBlock* operands = product.operands + row;
    Integers dots[Rows][vectors];
#pragma GCC unroll 32
    for (int index = 0; index < Rows * vectors; ++index) {
      dots[index / vectors][index % vectors] =
          hn::Set(integers, Codec::start_of(operands[index / vectors]));
    }
    for (PartPlace at = first; at.part < parts; at.advance<Codec::format>()) {
      ahead.fetch();
      Codec::add_part(at, operands, dots);
    }
    add_scaled(product, first, row, strip * strip_rows, dots);
  }
  lookahead.catch_up_with(ahead);
}

template <class Codec>
constexpr int most_rows = std::min(6, Codec::most_dots / strip_vectors);

template <class Codec, int Rows>
constexpr int most_strips =
    std::bit_floor<unsigned>(std::min(panel_strips, Codec::most_dots / Rows / strip_vectors));

template <class Codec, int Rows, int Strips = most_strips<Codec, Rows>>
HWY_INLINE void multiply_rows(const BlockProduct& product, Range rows, Range strips,
                              Lookahead& lookahead) {
  for (; strips.size() >= Strips; strips.begin += Strips) {
    multiply_tiles<Codec, Rows, Strips>(product, rows, strips.begin, lookahead);
  }
  if constexpr (Strips > 1) {
    multiply_rows<Codec, Rows, Strips / 2>(product, rows, strips, lookahead);
  }
}

template <class Codec, int Rows = most_rows<Codec>>
HWY_INLINE void multiply_block(const BlockProduct& product, Range rows, int64_t strips,
                               Lookahead& lookahead) {
  const int64_t tiled_end = rows.end - (rows.size() % Rows);
  if (tiled_end > rows.begin) {
    multiply_rows<Codec, Rows>(product, {rows.begin, tiled_end}, {0, strips}, lookahead);
  }
  if constexpr (Rows > 1) {
    if (tiled_end < rows.end) {
      multiply_block<Codec, Rows - 1>(product, {tiled_end, rows.end}, strips, lookahead);
    }
  }
}

// q8's multiply_block with dots, for a format that widens its blocks to q8's.
void multiply_q8_block(const BlockProduct& product, Range rows, int64_t strips,
                       Lookahead& lookahead);

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
