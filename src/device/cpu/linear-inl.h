// The Linear kernel: a norm on the way in, and bias, activation and gate on the way out.
#if defined(SHARDLM_CPU_LINEAR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_LINEAR_INL_H
#undef SHARDLM_CPU_LINEAR_INL_H
#else
#define SHARDLM_CPU_LINEAR_INL_H
#endif

#include <algorithm>

#include "device/cpu/activation-inl.h"
#include "device/cpu/product-inl.h"
#include "device/cpu/simd_kernels.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

template <class Target>
void make_operand_row(const Linear& kernel, int64_t token, Target* target) {
  const Tensor& input = kernel.input;
  if (kernel.norm.kind != NormKind::none) {
    normalize(kernel.norm, input.row<float>(token), input.columns, target);
  } else if (input.dtype == DType::f32) {
    convert(input.row<float>(token), input.columns, target);
  } else {
    convert(input.row<Bf16>(token), input.columns, target);
  }
  std::fill(target + input.columns, target + kernel.weights.shape.padded_columns(), Target{});
}

inline void make_operands(const Linear& kernel, Range tokens, const Tensor& operands) {
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    if (operands.dtype == DType::f32) {
      make_operand_row(kernel, token, operands.row<float>(token));
    } else {
      make_operand_row(kernel, token, operands.row<Bf16>(token));
    }
  }
}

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

template <class Element>
void project_as(const Linear& kernel, const Tensor& operands, Range tokens, Range outputs) {
  constexpr int64_t panel_rows = max_tile_strips * strip_rows;
  const int64_t columns = kernel.weights.shape.padded_columns();
  const int64_t rows_per_output = kernel.weights.shape.gated ? 2 : 1;
  const int64_t panel_outputs = panel_rows / rows_per_output;

  HWY_ALIGN float sums[max_linear_tokens][panel_rows];
  for (int64_t first = outputs.begin; first < outputs.end; first += panel_outputs) {
    const Range panel{first, std::min(outputs.end, first + panel_outputs)};
    const Product<Element> product{
        .operands = operands.row<Operand<Element>>(tokens.begin),
        .operand_stride = operands.stride,
        .strips = reinterpret_cast<const Element*>(kernel.weights.data) +
                  (first * rows_per_output * columns),
        .strip_columns = columns,
        .depth = columns,
        .sums = &sums[0][0],
        .sum_stride = panel_rows,
    };
    multiply(product, tokens.size(), divide_up(panel.size(), strip_rows) * rows_per_output);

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

inline void project(const Linear& kernel, const Tensor& operands, Range tokens, Range outputs) {
  if (kernel.weights.shape.format == WeightFormat::f32) {
    project_as<float>(kernel, operands, tokens, outputs);
  } else {
    project_as<Bf16>(kernel, operands, tokens, outputs);
  }
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
