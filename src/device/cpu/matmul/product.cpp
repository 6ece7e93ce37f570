// The tiles of a product in f32 or bf16, and Linear's epilogue. They are built once, here, for all
// the kernels that call them.
#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/matmul/product.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/activation/functions-inl.h"
#include "device/cpu/matmul/linear_panels-inl.h"
#include "device/cpu/matmul/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

template <int Rows, int Strips, class Element>
HWY_INLINE void multiply_tile(const Product<Element>& product, Lookahead& ahead) {
  Vector sums[Rows][Strips * strip_vectors];
  start_sums(product, sums);
  for (int64_t column = 0; column < product.depth; column += per_lane<Element>) {
    if (column % (lines_between_fetches * per_lane<Element>) == 0) ahead.fetch();
    add_terms<0>(product, column, sums);
    if constexpr (!std::is_same_v<Element, Operand<Element>>) {
      // Loading the line again is cheaper than the registers that would keep it.
      HWY_FENCE;
      add_terms<1>(product, column, sums);
    }
  }
  store_sums(sums, product.sums, product.sum_stride);
}

template <int Rows, int Strips, class Element>
HWY_NOINLINE void multiply_tiles(const Product<Element>& product, Range rows, int64_t strip) {
  Lookahead ahead = product.lookahead == nullptr ? Lookahead() : *product.lookahead;
  for (int64_t row = rows.begin; row < rows.end; row += Rows) {
    multiply_tile<Rows, Strips>(product.from(row, strip), ahead);
  }
  if (product.lookahead != nullptr) product.lookahead->catch_up_with(ahead);
}

// In the widest tiles that fit. Few rows thus read several strips at once, which draws more from
// memory.
template <int Rows, int Strips = panel_strips, class Element>
HWY_INLINE void multiply_rows(const Product<Element>& product, Range rows, Range strips) {
  if constexpr (Rows * Strips * strip_vectors <= tile_vectors) {
    for (; strips.size() >= Strips; strips.begin += Strips) {
      multiply_tiles<Rows, Strips>(product, rows, strips.begin);
    }
  }
  if constexpr (Strips > 1) multiply_rows<Rows, Strips / 2>(product, rows, strips);
}

// Takes rows in tiles of `Rows`, and then the rest in a smaller one.
template <int Rows, class Element>
HWY_INLINE void multiply_from(const Product<Element>& product, Range rows, int64_t strips) {
  const int64_t tiled_end = rows.end - (rows.size() % Rows);
  if (tiled_end > rows.begin) multiply_rows<Rows>(product, {rows.begin, tiled_end}, {0, strips});
  if constexpr (Rows > 1) {
    if (tiled_end < rows.end) multiply_from<Rows - 1>(product, {tiled_end, rows.end}, strips);
  }
}

void multiply(const Product<float>& product, int64_t rows, int64_t strips) {
  multiply_from<tile_rows>(product, {0, rows}, strips);
}

void multiply(const Product<Bf16>& product, int64_t rows, int64_t strips) {
  multiply_from<tile_rows>(product, {0, rows}, strips);
}

template <class Target>
HWY_NOINLINE void finish_outputs_as(const Linear& kernel, const float* sums, Range tokens,
                                    Range outputs) {
  // Copied, as the compiler must assume that any store changes the kernel.
  const bool is_gated = kernel.weights.shape.gated;
  const bool accumulates = kernel.accumulate;
  const Activation activation = kernel.activation;
  const int64_t stride = kernel.output.stride;
  const bool has_bias = !kernel.bias.empty();
  const auto bias_at = [&](int64_t row, int64_t left) HWY_ATTR {
    return has_bias ? load(kernel.bias.row<float>(0) + row, left) : splat(0);
  };

  for (int64_t index = 0; index < outputs.size(); index += lanes) {
    const int64_t output = outputs.begin + index;
    const int64_t left = outputs.end - output;
    const Vector bias = bias_at(output, left);
    const Vector gated_bias =
        is_gated ? bias_at(kernel.weights.shape.outputs + output, left) : bias;
    const float* sum = sums + index + (is_gated ? index / strip_rows * strip_rows : 0);
    Target* target = kernel.output.row<Target>(tokens.begin) + output;
    for (int64_t token = tokens.begin; token < tokens.end;
         ++token, sum += panel_rows, target += stride) {
      // A panel writes a few lines of many rows, which the processor does not foresee.
      __builtin_prefetch(target + (3 * tile_rows * stride), 1);
      Vector value = activate(activation, hn::Add(load(sum), bias));
      if (is_gated) value = hn::Mul(value, hn::Add(load(sum + strip_rows), gated_bias));
      if (accumulates) value = hn::Add(load(target, left), value);
      store(value, target, left);
    }
  }
}

void finish_outputs(const Linear& kernel, const float* sums, Range tokens, Range outputs) {
  (kernel.output.dtype == DType::f32 ? finish_outputs_as<float>
                                     : finish_outputs_as<Bf16>)(kernel, sums, tokens, outputs);
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
