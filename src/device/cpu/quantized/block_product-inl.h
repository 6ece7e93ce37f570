// What every way of multiplying a quantized block starts from, and ends with.
#if defined(SHARDLM_CPU_QUANTIZED_BLOCK_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_QUANTIZED_BLOCK_PRODUCT_INL_H
#undef SHARDLM_CPU_QUANTIZED_BLOCK_PRODUCT_INL_H
#else
#define SHARDLM_CPU_QUANTIZED_BLOCK_PRODUCT_INL_H
#endif

#include <algorithm>
#include <cstddef>

#include "device/cpu/product-inl.h"
#include "device/cpu/quantized/dots-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

// One block of some strips, times some tokens.
struct BlockProduct {
  const OperandBlock* operands;
  const std::byte* blocks;
  int64_t strip_bytes;
  int64_t parts;
  float* sums;
  bool is_first;

  // The first part, for a tile whose lanes start at this row of the panel.
  HWY_INLINE PartPlace place(WeightFormat format, int64_t weight_row) const {
    const std::byte* first =
        blocks + (weight_row / strip_rows * strip_bytes) + (weight_row % strip_rows * lane_bytes);
    return {first, first + header_bytes(format, parts), strip_bytes, 0};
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

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
