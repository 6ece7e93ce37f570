// The one matrix product behind projections and attention: rows of operands times strips.
// Every sum takes its terms from left to right, in a tile of any size.
#if defined(SHARDLM_CPU_MATMUL_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_MATMUL_PRODUCT_INL_H
#undef SHARDLM_CPU_MATMUL_PRODUCT_INL_H
#else
#define SHARDLM_CPU_MATMUL_PRODUCT_INL_H
#endif

#include <algorithm>
#include <bit>

#include "device/cpu/integers-inl.h"
#include "device/cpu/matmul/lookahead.h"
#include "device/cpu/matmul/strips.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

// What an Element of a strip is multiplied by.
template <class Element>
using Operand = std::conditional_t<std::is_same_v<Element, uint8_t>, int16_t,
                                   std::conditional_t<has_bf16_dots, Element, float>>;

// sums[r][s] = sum over c < depth of operands[r][c] * (row s of the strips)[c]
//
// Bytes give exact sums, which are stored as i32. Of each four in a lane, the first and third meet
// the first two operands.
template <class Element>
struct Product {
  const Operand<Element>* operands;
  int64_t operand_stride;
  const Element* strips;
  int64_t strip_columns;
  // Even for bf16, and a multiple of 16 for bytes.
  int64_t depth;
  float* sums;
  int64_t sum_stride;
  // Carries on from the sums that are there.
  bool accumulate = false;
  Lookahead* lookahead = nullptr;

  Product from(int64_t row, int64_t strip) const {
    Product rest = *this;
    rest.operands += row * operand_stride;
    rest.strips += strip * strip_rows * strip_columns;
    rest.sums += (row * sum_stride) + (strip * strip_rows);
    return rest;
  }
};

template <class Element>
constexpr int64_t per_lane = lane_bytes / sizeof(Element);

constexpr int strip_vectors = strip_rows / lanes;
// Three quarters of the registers accumulate.
constexpr int tile_vectors = vector_registers * 3 / 4;
constexpr int tile_rows = std::min(6, tile_vectors / strip_vectors);
constexpr int64_t lines_between_fetches = 4;

// The strips of the widest tile with so many rows. Few rows thus read several strips at once, which
// draws more from memory, unless prefers_one_stream().
template <class Element>
constexpr int widest_strips(int64_t rows) {
  // Weights stay in registers while the rows pass, unless one row of floats uses them up at once.
  const bool holds_weights = rows > 1 || std::is_same_v<Element, uint8_t>;
  const int64_t vectors = std::min<int64_t>(
      tile_vectors / rows, (vector_registers - 2) / (rows + (holds_weights ? 1 : 0)));
  return std::bit_floor<unsigned>(std::clamp<int64_t>(vectors / strip_vectors, 1, panel_strips));
}

// How often a product calls its lookahead on a panel whose strips have this many bytes. With too
// low a count the fetches come in bursts, which was measured to cost a quarter of the bandwidth.
template <class Element>
constexpr int64_t fetches_in_product(int64_t rows, int64_t bytes, int64_t strips = panel_strips) {
  const auto tiles_for = [strips](int64_t count) {
    return count == 0 ? 0 : divide_up(strips, widest_strips<Element>(count));
  };
  return ((rows / tile_rows * tiles_for(tile_rows)) + tiles_for(rows % tile_rows)) *
         divide_up(bytes, lines_between_fetches * line_bytes);
}

// AVX2 has no register to spare in a full tile. Left alone, GCC spills five sums between a line's
// two halves, which costs a third of the speed.
HWY_INLINE void keep_in_register([[maybe_unused]] Vector& sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2
  if constexpr (has_fma && vector_registers == 16) asm volatile("" : "+x"(sum.raw));
#endif
}

// Adds the terms of one line of each strip, or of one of its two columns of bf16 (`Half`) where the
// processor cannot take both at once.
template <int Half, class Element, int Rows, int Vectors>
HWY_INLINE void add_terms(const Product<Element>& product, int64_t column,
                          Vector (&sums)[Rows][Vectors]) {
  constexpr bool is_bf16 = std::is_same_v<Element, Bf16>;
  constexpr bool takes_pairs = is_bf16 && has_bf16_dots;
  const hn::Repartition<Element, Floats> elements;

  Vector weights[Vectors];
#pragma GCC unroll 16
  for (int vector = 0; vector < Vectors; ++vector) {
    const Element* line =
        product.strips + (((vector / strip_vectors * product.strip_columns) + column) * strip_rows);
    const auto loaded = hn::Load(elements, line + (vector % strip_vectors * hn::Lanes(elements)));
    if constexpr (!is_bf16 || takes_pairs) {
      weights[vector] = hn::BitCast(floats, loaded);
    } else if constexpr (Half == 0) {
      weights[vector] = hn::PromoteEvenTo(floats, loaded);
    } else {
      weights[vector] = hn::PromoteOddTo(floats, loaded);
    }
  }

#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    float lane = 0;
    hwy::CopyBytes<lane_bytes>(product.operands + (row * product.operand_stride) + column + Half,
                               &lane);
    const Vector operand = splat(lane);
#pragma GCC unroll 16
    for (int vector = 0; vector < Vectors; ++vector) {
      Vector& sum = sums[row][vector];
      if constexpr (takes_pairs) {
        Vector unused = sum;
        sum = hn::ReorderWidenMulAccumulate(floats, hn::BitCast(elements, weights[vector]),
                                            hn::BitCast(elements, operand), sum, unused);
      } else {
        sum = hn::MulAdd(weights[vector], operand, sum);
        keep_in_register(sum);
      }
    }
  }
}

// Calls `visit(sum, element)` for each sum of a tile, with its place in rows `stride` apart.
template <int Rows, int Vectors, class Element, class Visit>
HWY_INLINE void for_each_sum(Vector (&sums)[Rows][Vectors], Element* first, int64_t stride,
                             const Visit& visit) {
  // Left alone, GCC works out every address ahead of the product, and spills them all.
  asm volatile("" : "+r"(first));
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row, first += stride) {
#pragma GCC unroll 16
    for (int vector = 0; vector < Vectors; ++vector) {
      visit(sums[row][vector], first + (vector * lanes));
    }
  }
}

template <class Element, int Rows, int Vectors>
HWY_INLINE void start_sums(const Product<Element>& product, Vector (&sums)[Rows][Vectors]) {
  if (product.accumulate) {
    for_each_sum(sums, product.sums, product.sum_stride,
                 [](Vector& sum, const float* source) HWY_ATTR { sum = load(source); });
  } else {
    for_each_sum(sums, product.sums, 0, [](Vector& sum, const float*) HWY_ATTR { sum = splat(0); });
  }
}

template <int Rows, int Vectors, class Target>
HWY_INLINE void store_sums(Vector (&sums)[Rows][Vectors], Target* first, int64_t stride) {
  for_each_sum(sums, first, stride,
               [](Vector& sum, Target* target) HWY_ATTR { store(sum, target); });
}

// In product.cpp.
void multiply(const Product<float>& product, int64_t rows, int64_t strips);
void multiply(const Product<Bf16>& product, int64_t rows, int64_t strips);
void multiply(const Product<uint8_t>& product, int64_t rows, int64_t strips);

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
