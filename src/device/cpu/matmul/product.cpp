// The tiles of a product in f32, bf16 or bytes, and Linear's epilogue. They are built once, here,
// for all the kernels that call them.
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

// As add_terms, for half of the bytes of a line.
template <int Half, int Rows, int Vectors>
HWY_INLINE void add_byte_terms(const uint8_t* line, int64_t strip_bytes, const int16_t* operands,
                               int64_t stride, Integers (&sums)[Rows][Vectors]) {
  Shorts weights[Vectors];
#pragma GCC unroll 16
  for (int vector = 0; vector < Vectors; ++vector) {
    const auto loaded = hn::Load(unsigned_bytes, line + (vector / strip_vectors * strip_bytes) +
                                                     (vector % strip_vectors * lanes * lane_bytes));
    weights[vector] =
        Half == 0 ? hn::PromoteEvenTo(shorts, loaded) : hn::PromoteOddTo(shorts, loaded);
  }

#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    const Shorts pair = hn::BitCast(shorts, splat_lane(operands + (row * stride) + (2 * Half)));
#pragma GCC unroll 16
    for (int vector = 0; vector < Vectors; vector += 2) {
      Integers term = hn::WidenMulPairwiseAdd(integers, weights[vector], pair);
      if constexpr (Vectors > 1) {
        // Zen takes two products and then two sums faster than it takes them in turns.
        Integers next = hn::WidenMulPairwiseAdd(integers, weights[vector + 1], pair);
        settle(term);
        settle(next);
        add_in_place(sums[row][vector], term);
        add_in_place(sums[row][vector + 1], next);
      } else {
        add_in_place(sums[row][vector], term);
      }
    }
  }
}

template <int Rows, int Strips>
HWY_INLINE void multiply_tile(const Product<uint8_t>& product, Lookahead& ahead) {
  constexpr int vectors = Strips * strip_vectors;
  Integers sums[Rows][vectors];
#pragma GCC unroll 32
  for (int index = 0; index < Rows * vectors; ++index) {
    sums[index / vectors][index % vectors] = hn::Zero(integers);
  }
  const int64_t strip_bytes = product.strip_columns * strip_rows;
  const int64_t stride = product.operand_stride;
  const uint8_t* lines = product.strips;
  const int16_t* operands = product.operands;
  for (const int16_t* end = operands + product.depth; operands < end;) {
    ahead.fetch();
#pragma GCC unroll 4
    for (int line = 0; line < lines_between_fetches; ++line) {
      add_byte_terms<0>(lines, strip_bytes, operands, stride, sums);
      // Loading the line again is cheaper than the registers that would keep it.
      asm volatile("" : "+r"(lines));
      add_byte_terms<1>(lines, strip_bytes, operands, stride, sums);
      lines += line_bytes;
      operands += per_lane<uint8_t>;
    }
  }
#pragma GCC unroll 32
  for (int index = 0; index < Rows * vectors; ++index) {
    store(hn::BitCast(floats, sums[index / vectors][index % vectors]),
          product.sums + (index / vectors * product.sum_stride) + (index % vectors * lanes));
  }
}

template <int Rows, int Strips, class Element>
HWY_NOINLINE void multiply_tiles(const Product<Element>& product, Range rows, int64_t strip) {
  Lookahead ahead = product.lookahead == nullptr ? Lookahead() : *product.lookahead;
  for (int64_t row = rows.begin; row < rows.end; row += Rows) {
    multiply_tile<Rows, Strips>(product.from(row, strip), ahead);
  }
  if (product.lookahead != nullptr) product.lookahead->catch_up_with(ahead);
}

template <int Rows, class Element, int Strips = widest_strips<Element>(Rows)>
HWY_INLINE void multiply_rows(const Product<Element>& product, Range rows, Range strips) {
  for (; strips.size() >= Strips; strips.begin += Strips) {
    multiply_tiles<Rows, Strips>(product, rows, strips.begin);
  }
  if constexpr (Strips > 1) multiply_rows<Rows, Element, Strips / 2>(product, rows, strips);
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

void multiply(const Product<uint8_t>& product, int64_t rows, int64_t strips) {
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
      if (is_gated) {
        const Vector other = hn::Add(load(sum + strip_rows), gated_bias);
        value = hn::Mul(value, gated_value(activation, other));
      }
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
