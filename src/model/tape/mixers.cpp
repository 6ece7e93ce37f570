// The tape's operations in which tokens meet: attention, its gate, and the delta rule.
#include "model/tape/tape.h"

namespace shardlm {
namespace {

struct Heads {
  Heads(const Tensor& qkv, const AttentionHeads& heads) {
    const int64_t key_start = heads.query_heads.size() * heads.head_dim;
    const int64_t value_start = key_start + (heads.kv_heads.size() * heads.head_dim);
    queries = qkv.slice_columns({0, key_start});
    keys = qkv.slice_columns({key_start, value_start});
    values = qkv.slice_columns({value_start, value_start + keys.columns});
  }

  Tensor queries;
  Tensor keys;
  Tensor values;
};

}  // namespace

Value Tape::attend(const Value& input, const AttentionHeads& heads, const Split& outputs) {
  const Tensor rotation = heads.rope ? rotations_.at(*heads.rope) : Tensor{};
  const auto rotate = [=, this](const Tensor& part, bool reverse) {
    if (!rotation.empty()) queue_.run(Rotate{part, heads.head_dim, rotation, reverse});
  };
  const auto position = [&](const Tensor& part, const Norm& norm) {
    const Tensor positioned = norm.kind == NormKind::none ? part : normalized(part, norm);
    rotate(positioned, /*reverse=*/false);
    return positioned;
  };
  const auto unposition = [this, rotate](const Tensor& part, const Norm& norm,
                                         const Tensor& gradient, const Gradients& gradients) {
    rotate(gradient, /*reverse=*/true);
    if (norm.kind != NormKind::none) run_with_weights({part, norm, gradient, gradient}, gradients);
  };

  const Heads parts(input.tensor, heads);
  const SelfAttention attention{
      .queries = position(parts.queries, heads.query_norm),
      .keys = position(parts.keys, heads.key_norm),
      .values = parts.values,
      .head_dim = heads.head_dim,
      .scale = heads.scale,
      .window = heads.window,
      .bounds = bounds_,
      .longest_sequence = longest_sequence_,
      .output = narrow(outputs.total()),
      .log_sums = memory_.take(DType::f32, heads.query_heads.size(), input.tensor.rows),
  };
  queue_.run(attention);

  const Value output = new_value(attention.output);
  steps_.emplace_back([=, this](const Gradients& gradients) {
    const Heads gradient(gradient_columns(input, {0, input.tensor.columns}), heads);
    queue_.run(SelfAttentionGradient{attention, gradient_of(output), gradient.queries,
                                     gradient.keys, gradient.values});
    unposition(parts.queries, heads.query_norm, gradient.queries, gradients);
    unposition(parts.keys, heads.key_norm, gradient.keys, gradients);
  });
  return output;
}

Value Tape::gate(const Value& value, const Split& /*columns*/, const Value& gates) {
  const Range columns{gates.tensor.columns - value.tensor.columns, gates.tensor.columns};
  const Tensor gate = gates.tensor.slice_columns(columns);
  const Value output = new_value(narrow(columns.size()));
  queue_.run(SigmoidGate{gate, value.tensor, output.tensor});
  steps_.emplace_back([=, this](const Gradients& /*gradients*/) {
    const Tensor gradient = narrow(columns.size());
    queue_.run(SigmoidGateGradient{gate, value.tensor, gradient_of(output),
                                   gradient_columns(gates, columns), gradient});
    add_gradient(value, gradient);
  });
  return output;
}

Value Tape::delta_rule(const Value& inputs, const Value& controls, DeltaRule kernel,
                       int64_t /*layer*/, const Split& outputs) {
  const StateShape shape = kernel.states.shape;
  const int64_t width = outputs.total();
  const Range channels{0, shape.channels()};
  const Range gates{channels.end, channels.end + width};
  const Convolve convolution{inputs.tensor.slice_columns(channels), kernel.filters,
                             kernel.activation, bounds_, narrow(channels.size())};
  const DeltaScan scan{.shape = shape,
                       .channels = convolution.output,
                       .controls = controls.tensor,
                       .log_rates = kernel.log_rates,
                       .step_biases = kernel.step_biases,
                       .bounds = bounds_,
                       .longest_sequence = longest_sequence_,
                       .output = narrow(width),
                       .errors = wide(width)};
  queue_.run(convolution);
  queue_.run(scan);

  // The gates beside the normalized heads, as a gated activation takes them.
  const Value halves = new_value(narrow(2 * width));
  const Range first_half{0, width};
  const Range second_half{width, 2 * width};
  queue_.run(Convert{.input = inputs.tensor.slice_columns(gates),
                     .output = halves.tensor.slice_columns(first_half)});
  queue_.run(Normalize{scan.output, kernel.norm, halves.tensor.slice_columns(second_half)});

  steps_.emplace_back([=, this](const Gradients& gradients) {
    const Tensor gradient = gradient_of(halves);
    queue_.run(Convert{.input = gradient.slice_columns(first_half),
                       .output = gradient_columns(inputs, gates)});
    const DeltaScanGradient back{scan, narrow(width), narrow(channels.size()),
                                 narrow(controls.tensor.columns), wide(2 * shape.value_heads)};
    run_with_weights(
        {scan.output, kernel.norm, gradient.slice_columns(second_half), back.output_gradient},
        gradients);
    queue_.run(back);
    add_gradient(controls, back.control_gradient);
    const Range heads{0, shape.value_heads};
    queue_.run(ColumnSums{back.rate_gradients.slice_columns(heads), gradients.accumulate,
                          gradients.of(scan.log_rates)});
    queue_.run(ColumnSums{back.rate_gradients.slice_columns(shifted(heads, heads.end)),
                          gradients.accumulate, gradients.of(scan.step_biases)});
    queue_.run(ConvolveGradient{convolution, back.channel_gradient,
                                gradient_columns(inputs, channels),
                                gradients.of(convolution.filters), gradients.accumulate});
  });
  return activate(halves, Activation::silu, width);
}

}  // namespace shardlm
