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
void project_as(const Linear& kernel, const Tensor& operands, const LinearPiece& piece) {
  constexpr int64_t block_bytes = 64 * line_bytes;
  constexpr int64_t column_bytes = strip_rows * sizeof(Element);
  const int64_t strip_bytes = kernel.weights.shape.strip_bytes();
  const int64_t rows = piece.tokens.size();
  project_panels(kernel, piece, block_bytes,
                 [&](const PanelBlock& block, const PanelBlock& next, float* sums) {
                   Lookahead lookahead = look_ahead(block, next, strip_bytes, rows,
                                                    fetches_in_product(rows, block.bytes));
                   const Product<Element> product{
                       .operands = operands.row<Operand<Element>>(piece.tokens.begin) +
                                   (block.index * block_bytes / column_bytes),
                       .operand_stride = operands.stride,
                       .strips = reinterpret_cast<const Element*>(block.data),
                       .strip_columns = strip_bytes / column_bytes,
                       .depth = block.bytes / column_bytes,
                       .sums = sums,
                       .sum_stride = panel_rows,
                       .accumulate = block.index > 0,
                       .lookahead = &lookahead,
                   };
                   multiply(product, rows, block.strips);
                 });
}

inline void project(const Linear& kernel, const Tensor& operands, const LinearPiece& piece) {
  if (kernel.weights.shape.format == WeightFormat::f32) {
    project_as<float>(kernel, operands, piece);
  } else {
    project_as<Bf16>(kernel, operands, piece);
  }
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
