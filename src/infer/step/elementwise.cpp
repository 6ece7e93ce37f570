// An inference step's operations on single elements, and on what lies beside the residual.
#include "infer/step/inference_pass.h"

namespace shardlm {

Value InferencePass::zeros(const Value& like, int64_t columns) {
  const Tensor sum = take_sums(like.tensor.rows, columns);
  run(Clear{sum});
  return {sum};
}

// In these three, the residual's rows go on past its columns, as Activations lays them out.
Value InferencePass::repeat(const Value& residual, int64_t streams) {
  const int64_t width = residual.tensor.columns;
  const Tensor others = residual.tensor.slice_columns({width, streams * width});
  run(Multiply{.left = {residual.tensor}, .output = {others, streams - 1}});
  return {residual.tensor.slice_columns({0, streams * width})};
}

void InferencePass::keep_layer_inputs(const Value& residual, const Value& inputs) {
  run(Convert{.input = inputs.tensor,
              .output = layer_input(residual, {0, inputs.tensor.columns}).tensor});
}

Value InferencePass::layer_input(const Value& residual, Range columns) {
  return {residual.tensor.slice_columns(shifted(columns, resources_.spec.residual_columns()))};
}

Value InferencePass::normalize(const Value& input, const Norm& norm, int64_t groups) {
  const Tensor output = take_sums(input.tensor.rows, input.tensor.columns);
  for_each_norm_group(norm, groups, [&](const Norm& own, Range columns) {
    run(Normalize{input.tensor.slice_columns(columns), own, output.slice_columns(columns)});
  });
  return {output};
}

Value InferencePass::scale(const Value& input, float factor) {
  const Tensor output = take_sums(input.tensor.rows, input.tensor.columns);
  run(Convert{.input = input.tensor, .output = output, .scale = factor});
  return {output};
}

Value InferencePass::activate(const Value& input, Activation activation) {
  const Tensor output = take_sums(input.tensor.rows, input.tensor.columns);
  run(Activate{input.tensor, activation, output});
  return {output};
}

Value InferencePass::add_product(const GroupedValue& residual, const GroupedValue& left,
                                 const GroupedValue& right, float scale) {
  run(Multiply{left.rows(), right.rows(), residual.rows(), scale, /*accumulate=*/true});
  return residual.value;
}

Value InferencePass::scale_residual(const Value& residual, const Tensor& factor) {
  run(Multiply{{residual.tensor}, {factor}, {residual.tensor}});
  return residual;
}

}  // namespace shardlm
