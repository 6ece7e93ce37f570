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
#include "device/cpu/lookahead.h"
#include "device/cpu/product-inl.h"
#include "device/cpu/simd_kernels.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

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

// One block of a panel's strips.
struct PanelBlock {
  const std::byte* data;
  int64_t strips;
  int64_t index;
  // Of one strip.
  int64_t bytes;
};

// Cuts strips into blocks of `block_bytes`, so that a panel's block stays in the first-level cache
// while all the tokens pass. `multiply(block, next, sums)` adds a block's terms to panel_rows sums
// for each token, and may fetch `next` meanwhile.
template <class Multiply>
void project_panels(const Linear& kernel, const LinearPiece& piece, int64_t block_bytes,
                    const Multiply& multiply) {
  const int64_t rows_per_output = kernel.weights.shape.gated ? 2 : 1;
  const int64_t panel_outputs = panel_rows / rows_per_output;
  const int64_t strip_bytes = kernel.weights.shape.strip_bytes();
  const int64_t blocks = divide_up(strip_bytes, block_bytes);
  const auto block_at = [&](int64_t first, int64_t index) -> PanelBlock {
    const int64_t outputs = std::min(panel_outputs, piece.horizon - first);
    if (outputs <= 0) return {};
    const int64_t strip = first / strip_rows * rows_per_output;
    return {kernel.weights.data + (strip * strip_bytes) + (index * block_bytes),
            divide_up(outputs, strip_rows) * rows_per_output, index,
            std::min(block_bytes, strip_bytes - (index * block_bytes))};
  };

  HWY_ALIGN float sums[max_linear_tokens][panel_rows];
  for (int64_t first = piece.outputs.begin; first < piece.outputs.end; first += panel_outputs) {
    for (int64_t index = 0; index < blocks; ++index) {
      multiply(block_at(first, index),
               index + 1 < blocks ? block_at(first, index + 1) : block_at(first + panel_outputs, 0),
               &sums[0][0]);
    }
    const Range panel{first, std::min(piece.outputs.end, first + panel_outputs)};
    for (int64_t token = piece.tokens.begin; token < piece.tokens.end; ++token) {
      const float* token_sums = sums[token - piece.tokens.begin];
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
