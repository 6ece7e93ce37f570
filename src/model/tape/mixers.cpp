// The tape's operations in which tokens meet: attention, its gate, and the delta rule.
#include <algorithm>

#include "model/tape/tape.h"

namespace shardlm {
namespace {

struct Heads {
  // A layer that reads another's keys and values has none here.
  Heads(const Tensor& qkv, const AttentionHeads& heads) {
    const int64_t key_start = heads.query_heads.size() * heads.head_dim;
    const Range key_columns = shifted({0, heads.kv_heads.size() * heads.head_dim}, key_start);
    queries = qkv.slice_columns({0, key_start});
    if (heads.kv_layer) return;
    keys = qkv.slice_columns(key_columns);
    values = qkv.slice_columns(shifted(key_columns, heads.values_are_keys ? 0 : keys.columns));
  }

  Tensor queries;
  Tensor keys;
  Tensor values;
};

// The keys, or the values, of a tensor that has both.
Tensor half_of(const Tensor& both, int64_t half) {
  return both.slice_columns(Range{half, half + 1}.scaled(both.columns / 2));
}

}  // namespace

void Tape::lay_out_sequences() {
  const std::vector<int32_t>& own = tokens_.bounds;
  std::vector<int32_t>& bounds = whole_bounds_;
  std::vector<int32_t>& positions = whole_positions_;
  const auto add = [&](Range tokens, bool is_copy) {
    stretches_.push_back({tokens, shifted({0, tokens.size()}, std::ssize(positions)), is_copy});
    positions.insert(positions.end(), tokens_.positions.begin() + tokens.begin,
                     tokens_.positions.begin() + tokens.end);
  };
  for (size_t index = 0; index + 1 < own.size(); ++index) {
    const int64_t shared = tokens_.shared.empty() ? 0 : tokens_.shared[index];
    if (shared > 0) add(shifted({0, shared}, own[index - 1]), /*is_copy=*/true);
    add({own[index], own[index + 1]}, /*is_copy=*/false);
    longest_sequence_ = std::max(longest_sequence_, std::ssize(positions) - bounds.back());
    bounds.push_back(static_cast<int32_t>(positions.size()));
  }
  bounds_ = upload(bounds);
  const Tensor whole_positions = tokens_.shared.empty() ? positions_ : upload(positions);
  for (const RopeSpec& rope : spec_.ropes) {
    const Tensor frequencies = memory_.take(DType::f32, 1, std::ssize(rope.frequencies));
    queue_.upload(Tensor::dense(const_cast<float*>(rope.frequencies.data()), DType::f32, 1,
                                frequencies.columns),
                  frequencies);
    frequencies_.push_back(frequencies);
    rotations_.push_back(
        memory_.take(DType::f32, whole_positions.columns, 2 * frequencies.columns));
    queue_.run(RopeAngles{whole_positions, frequencies, rope.scale, rotations_.back()});
  }
}

void Tape::lay_out_lent_heads() {
  const int64_t rows = std::ssize(whole_positions_);
  for (const LayerSpec& layer : spec_.layers) {
    const auto* attention = std::get_if<AttentionSpec>(&layer.mixer);
    if (attention == nullptr || !attention->kv_layer || lent_.contains(*attention->kv_layer)) {
      continue;
    }
    const int64_t columns = 2 * attention->kv_heads * attention->head_dim;
    const LentHeads& lent = lent_[*attention->kv_layer] = {
        memory_.take(settings_.dtype, rows, columns), memory_.take(DType::f32, rows, columns)};
    queue_.run(Clear{lent.gradient});
  }
}

Value Tape::spread(const Value& value, Range columns) {
  if (tokens_.shared.empty()) return value;
  const Tensor own = value.tensor.slice_columns(columns);
  const Value whole = new_value(memory_.take(own.dtype, stretches_.back().whole.end, own.columns));
  for (const Stretch& part : stretches_) {
    queue_.run(Convert{.input = own.slice_rows(part.tokens),
                       .output = whole.tensor.slice_rows(part.whole)});
  }
  steps_.emplace_back([=, this](const Gradients& /*gradients*/) {
    const Tensor gradient = gradient_of(whole);
    const Tensor sum = wide(own.columns);
    for (const Stretch& part : stretches_) {
      queue_.run(
          Convert{gradient.slice_rows(part.whole), part.is_copy, sum.slice_rows(part.tokens)});
    }
    queue_.run(Convert{.input = sum, .output = gradient_columns(value, columns)});
  });
  return whole;
}

Value Tape::keep_own_rows(const Value& whole) {
  if (tokens_.shared.empty()) return whole;
  const Value own = new_value(narrow(whole.tensor.columns));
  for (const Stretch& part : stretches_) {
    if (part.is_copy) continue;
    queue_.run(Convert{.input = whole.tensor.slice_rows(part.whole),
                       .output = own.tensor.slice_rows(part.tokens)});
  }
  steps_.emplace_back([=, this](const Gradients& /*gradients*/) {
    const Tensor own_gradient = gradient_of(own);
    const Tensor gradient = gradient_columns(whole, {0, whole.tensor.columns});
    for (const Stretch& part : stretches_) {
      const Tensor rows = gradient.slice_rows(part.whole);
      if (part.is_copy) {
        queue_.run(Clear{rows});
      } else {
        queue_.run(Convert{.input = own_gradient.slice_rows(part.tokens), .output = rows});
      }
    }
  });
  return own;
}

void Tape::grow_queries(const Tensor& queries, QueryGrowth growth) {
  growth.for_each_run(whole_positions_,
                      [&](Range rows, float factor) { rescale(queries.slice_rows(rows), factor); });
}

void Tape::rotate(const Tensor& part, const AttentionHeads& heads, bool reverse) {
  if (heads.rope) queue_.run(Rotate{part, heads.head_dim, rotations_.at(*heads.rope), reverse});
}

Tape::LentHeads Tape::lent_heads(const AttentionHeads& heads) const {
  const auto found = lent_.find(heads.kv_layer.value_or(heads.layer));
  return found != lent_.end() ? found->second : LentHeads{};
}

Value Tape::attend(const Value& projected, const AttentionHeads& heads, const Split& outputs) {
  const Value input = spread(projected, {0, heads.input_columns()});
  const auto position = [&](const Tensor& part, const Norm& norm) {
    const Tensor positioned = norm.kind == NormKind::none ? part : normalized(part, norm);
    rotate(positioned, heads, /*reverse=*/false);
    return positioned;
  };

  const Heads parts(input.tensor, heads);
  grow_queries(parts.queries, heads.growth);
  const LentHeads lent = lent_heads(heads);
  const bool has_value_norm = heads.value_norm.kind != NormKind::none;
  const Tensor values = has_value_norm ? normalized(parts.values, heads.value_norm) : parts.values;
  const SelfAttention attention{
      .queries = position(parts.queries, heads.query_norm),
      .keys = heads.kv_layer ? half_of(lent.values, 0) : position(parts.keys, heads.key_norm),
      .values = heads.kv_layer ? half_of(lent.values, 1) : values,
      .head_dim = heads.head_dim,
      .scale = heads.scale,
      .window = heads.window,
      .bounds = bounds_,
      .longest_sequence = longest_sequence_,
      .output = memory_.take(settings_.dtype, input.tensor.rows, outputs.total()),
      .log_sums = memory_.take(DType::f32, heads.query_heads.size(), input.tensor.rows),
      .sinks = heads.sinks,
      .sparsity = heads.sparsity,
  };
  queue_.run(attention);
  if (!lent.values.empty() && !heads.kv_layer) {
    queue_.run(Convert{.input = attention.keys, .output = half_of(lent.values, 0)});
    queue_.run(Convert{.input = attention.values, .output = half_of(lent.values, 1)});
  }

  const Value output = new_value(attention.output);
  steps_.emplace_back([=, this](const Gradients& gradients) {
    differentiate_attention(input, heads, attention, gradient_of(output), gradients);
  });
  return keep_own_rows(output);
}

void Tape::differentiate_attention(const Value& input, const AttentionHeads& heads,
                                   const SelfAttention& attention, const Tensor& output_gradient,
                                   const Gradients& gradients) {
  const auto unposition = [&](const Tensor& part, const Norm& norm, const Tensor& own) {
    rotate(own, heads, /*reverse=*/true);
    if (norm.kind != NormKind::none) run_with_weights({part, norm, own, own}, gradients);
  };
  const Heads parts(input.tensor, heads);
  const LentHeads lent = lent_heads(heads);
  Heads gradient(gradient_columns(input, {0, input.tensor.columns}), heads);
  if (heads.kv_layer) gradient.keys = narrow_like(attention.keys);
  if (heads.kv_layer || heads.values_are_keys) gradient.values = narrow_like(attention.values);
  const Tensor by_token = memory_.take(DType::f32, input.tensor.rows, heads.sinks.columns);
  queue_.run(SelfAttentionGradient{attention, output_gradient, gradient.queries, gradient.keys,
                                   gradient.values, by_token});
  if (!by_token.empty()) {
    queue_.run(ColumnSums{by_token, gradients.accumulate, gradients.of(heads.sinks)});
  }
  unposition(parts.queries, heads.query_norm, gradient.queries);
  grow_queries(gradient.queries, heads.growth);
  // The lender comes last, and takes the sum of all that read them.
  for (int64_t half = 0; half < 2 && !lent.gradient.empty(); ++half) {
    const Tensor own = half == 0 ? gradient.keys : gradient.values;
    queue_.run(Convert{own, /*accumulate=*/true, half_of(lent.gradient, half)});
    if (!heads.kv_layer) queue_.run(Convert{.input = half_of(lent.gradient, half), .output = own});
  }
  if (heads.kv_layer) return;
  unposition(parts.keys, heads.key_norm, gradient.keys);
  if (heads.value_norm.kind == NormKind::none) return;
  queue_.run(NormalizeGradient{parts.values, heads.value_norm, gradient.values,
                               heads.values_are_keys ? gradient.keys : gradient.values,
                               /*accumulate_input=*/heads.values_are_keys});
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

Value Tape::delta_rule(const Value& own_inputs, const Value& own_controls, DeltaRule kernel,
                       int64_t /*layer*/, const Split& outputs) {
  const Value inputs = spread(own_inputs, {0, own_inputs.tensor.columns});
  const Value controls = spread(own_controls, {0, own_controls.tensor.columns});
  const auto rows_of = [=, this](int64_t columns, std::optional<DType> dtype = std::nullopt) {
    return memory_.take(dtype.value_or(settings_.dtype), inputs.tensor.rows, columns);
  };
  const StateShape shape = kernel.states.shape;
  const int64_t width = outputs.total();
  const Range channels{0, shape.channels()};
  const Range gates{channels.end, channels.end + width};
  const Convolve convolution{inputs.tensor.slice_columns(channels), kernel.filters,
                             kernel.activation, bounds_, rows_of(channels.size())};
  const DeltaScan scan{.shape = shape,
                       .channels = convolution.output,
                       .controls = controls.tensor,
                       .log_rates = kernel.log_rates,
                       .step_biases = kernel.step_biases,
                       .bounds = bounds_,
                       .longest_sequence = longest_sequence_,
                       .output = rows_of(width),
                       .errors = rows_of(width, DType::f32)};
  queue_.run(convolution);
  queue_.run(scan);

  // The gates beside the normalized heads, as a gated activation takes them.
  const Value halves = new_value(rows_of(2 * width));
  const Range first_half{0, width};
  const Range second_half{width, 2 * width};
  queue_.run(Convert{.input = inputs.tensor.slice_columns(gates),
                     .output = halves.tensor.slice_columns(first_half)});
  queue_.run(Normalize{scan.output, kernel.norm, halves.tensor.slice_columns(second_half)});

  steps_.emplace_back([=, this](const Gradients& gradients) {
    const Tensor gradient = gradient_of(halves);
    queue_.run(Convert{.input = gradient.slice_columns(first_half),
                       .output = gradient_columns(inputs, gates)});
    const DeltaScanGradient back{scan, rows_of(width), rows_of(channels.size()),
                                 rows_of(controls.tensor.columns),
                                 rows_of(2 * shape.value_heads, DType::f32)};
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
  return keep_own_rows(activate(halves, kernel.gate_activation, width));
}

}  // namespace shardlm
