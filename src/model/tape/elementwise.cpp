// The tape's operations on single elements, and on values that outlive a block.
#include "model/tape/tape.h"

namespace shardlm {

Value Tape::zeros(const Value& /*like*/, int64_t columns) {
  const Value sum = new_sum(columns);
  queue_.run(Clear{sum.tensor});
  return sum;
}

Value Tape::repeat(const Value& residual, int64_t streams) {
  const Value start = zeros(residual, streams * residual.tensor.columns);
  return add_product({start, streams}, {residual}, {}, 1);
}

Value Tape::add_product(const GroupedValue& residual, const GroupedValue& left,
                        const GroupedValue& right, float scale) {
  const Value sum = next_residual(residual.value);
  queue_.run(Convert{.input = residual.value.tensor, .output = sum.tensor});
  queue_.run(Multiply{
      left.rows(), right.rows(), {sum.tensor, residual.groups}, scale, /*accumulate=*/true});
  steps_.emplace_back([=, this](const Gradients& /*gradients*/) {
    const auto differentiate = [&](const GroupedValue& factor, const GroupedValue& other) {
      if (factor.value.tensor.empty()) return;
      const Tensor gradient = wide(factor.value.tensor.columns);
      queue_.run(Multiply{
          {gradients_[sum.id], residual.groups}, other.rows(), {gradient, factor.groups}, scale});
      add_gradient(factor.value, gradient);
    };
    differentiate(left, right);
    differentiate(right, left);
  });
  return sum;
}

Value Tape::scale_residual(const Value& residual, const Tensor& factor) {
  const Value scaled = next_residual(residual);
  queue_.run(Multiply{{residual.tensor}, {factor}, {scaled.tensor}});
  steps_.emplace_back([=, this](const Gradients& /*gradients*/) {
    queue_.run(Multiply{{gradients_[scaled.id]}, {factor}, {gradients_[scaled.id]}});
  });
  return scaled;
}

Value Tape::scale(const Value& input, float factor) {
  const Value output = new_value(narrow_like(input.tensor));
  queue_.run(Convert{.input = input.tensor, .output = output.tensor, .scale = factor});
  steps_.emplace_back([=, this](const Gradients& /*gradients*/) {
    const Tensor gradient = narrow_like(input.tensor);
    queue_.run(Convert{.input = gradient_of(output), .output = gradient, .scale = factor});
    add_gradient(input, gradient);
  });
  return output;
}

Value Tape::activate(const Value& input, Activation activation) {
  return activate(narrowed(input), activation, input.tensor.columns);
}

Value Tape::normalize(const Value& input, const Norm& norm, int64_t groups) {
  const Value output = new_value(narrow_like(input.tensor));
  for_each_norm_group(norm, groups, [&](const Norm& own, Range columns) {
    queue_.run(
        Normalize{input.tensor.slice_columns(columns), own, output.tensor.slice_columns(columns)});
  });
  steps_.emplace_back([=, this](const Gradients& gradients) {
    const Tensor output_gradient = gradient_of(output);
    const Tensor gradient = memory_.take(input.tensor.dtype, ids_.columns, input.tensor.columns);
    for_each_norm_group(norm, groups, [&](const Norm& own, Range columns) {
      run_with_weights({input.tensor.slice_columns(columns), own,
                        output_gradient.slice_columns(columns), gradient.slice_columns(columns)},
                       gradients);
    });
    add_gradient(input, gradient);
  });
  return output;
}

// Its gradient is those columns of the whole's.
Value Tape::layer_input(const Value& /*residual*/, Range columns) {
  const Value part = new_value(layer_inputs_.tensor.slice_columns(columns));
  gradients_[part.id] = gradients_[layer_inputs_.id].slice_columns(columns);
  return part;
}

}  // namespace shardlm
