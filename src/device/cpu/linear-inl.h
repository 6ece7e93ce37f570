// The Linear kernel: its operands, and its product with weights of f32 or bf16.
#if defined(SHARDLM_CPU_LINEAR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_LINEAR_INL_H
#undef SHARDLM_CPU_LINEAR_INL_H
#else
#define SHARDLM_CPU_LINEAR_INL_H
#endif

#include <algorithm>

#include "device/cpu/panels-inl.h"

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

template <class Element>
void project_as(const Linear& kernel, const Tensor& operands, Range tokens, Range outputs) {
  const int64_t columns = kernel.weights.shape.padded_columns();
  Product<Element> product{
      .operands = operands.row<Operand<Element>>(tokens.begin),
      .operand_stride = operands.stride,
      .strip_columns = columns,
      .depth = columns,
      .sum_stride = panel_rows,
  };
  project_panels(kernel, tokens, outputs, [&](Range strips, float* sums) {
    product.strips = reinterpret_cast<const Element*>(kernel.weights.data) +
                     (strips.begin * strip_rows * columns);
    product.sums = sums;
    multiply(product, tokens.size(), strips.size());
  });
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
