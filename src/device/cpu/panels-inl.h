// The part of Linear that every format shares: it takes a matrix a few strips at a time, and
// applies the bias, activation and gate to their sums.
#if defined(SHARDLM_CPU_PANELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_PANELS_INL_H
#undef SHARDLM_CPU_PANELS_INL_H
#else
#define SHARDLM_CPU_PANELS_INL_H
#endif

#include <algorithm>

#include "device/cpu/activation-inl.h"
#include "device/cpu/product-inl.h"
#include "device/cpu/simd_kernels.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

constexpr int64_t panel_rows = max_tile_strips * strip_rows;

// Turns one token's sums, in the order of the strips, into its outputs.
template <class Target>
void finish_outputs(const Linear& kernel, const float* sums, Range outputs, Target* target) {
  const MatrixShape shape = kernel.weights.shape;
  const float* bias = kernel.bias.empty() ? nullptr : kernel.bias.row<float>(0);
  for (int64_t index = 0; index < outputs.size(); index += lanes) {
    const int64_t output = outputs.begin + index;
    const int64_t left = outputs.end - output;
    const float* sum = sums + index + (shape.gated ? index / strip_rows * strip_rows : 0);

    Vector value = load(sum);
    if (bias != nullptr) value = hn::Add(value, load(bias + output, left));
    value = activate(kernel.activation, value);
    if (shape.gated) {
      Vector gated = load(sum + strip_rows);
      if (bias != nullptr) gated = hn::Add(gated, load(bias + shape.outputs + output, left));
      value = hn::Mul(value, gated);
    }
    if (kernel.accumulate) value = hn::Add(load(target + output, left), value);
    store(value, target + output, left);
  }
}

// `multiply(strips, sums)` leaves panel_rows sums for each token.
template <class Multiply>
void project_panels(const Linear& kernel, Range tokens, Range outputs, const Multiply& multiply) {
  const int64_t rows_per_output = kernel.weights.shape.gated ? 2 : 1;
  const int64_t panel_outputs = panel_rows / rows_per_output;

  HWY_ALIGN float sums[max_linear_tokens][panel_rows];
  for (int64_t first = outputs.begin; first < outputs.end; first += panel_outputs) {
    const Range panel{first, std::min(outputs.end, first + panel_outputs)};
    multiply(Range{first / strip_rows, divide_up(panel.end, strip_rows)}.scaled(rows_per_output),
             &sums[0][0]);

    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const float* token_sums = sums[token - tokens.begin];
      if (kernel.output.dtype == DType::f32) {
        finish_outputs(kernel, token_sums, panel, kernel.output.row<float>(token));
      } else {
        finish_outputs(kernel, token_sums, panel, kernel.output.row<Bf16>(token));
      }
    }
  }
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
