#include "model/tape.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace shardlm {
namespace {

Tensor rows_of(const Matrix& matrix) {
  const MatrixShape& shape = matrix.shape;
  return Tensor::dense(matrix.data, traits_of(shape.format).element.value(), shape.rows(),
                       shape.columns);
}

template <class Element>
Tensor on_host(const std::vector<Element>& values, DType dtype) {
  return Tensor::dense(const_cast<Element*>(values.data()), dtype, 1, std::ssize(values));
}

struct Heads {
  Heads(const Tensor& qkv, const AttentionHeads& heads) {
    const int64_t key_start = heads.query_heads.size() * heads.head_dim;
    const int64_t value_start = key_start + (heads.kv_heads.size() * heads.head_dim);
    queries = qkv.slice_columns({0, key_start});
    keys = qkv.slice_columns({key_start, value_start});
    values = qkv.slice_columns({value_start, qkv.columns});
  }

  Tensor queries;
  Tensor keys;
  Tensor values;
};

}  // namespace

Tensor Gradients::of(const Tensor& parameter) const {
  const std::less<const std::byte*> is_before;
  if (parameter.empty() || weights.empty() || is_before(parameter.data, weights.data) ||
      !is_before(parameter.data, weights.data + weights.row_bytes())) {
    return {};
  }
  const int64_t offset = (parameter.data - weights.data) / size_of(weights.dtype);
  return Tensor::dense(values.row<float>(0) + offset, DType::f32, parameter.rows,
                       parameter.columns);
}

Tape::Tape(Queue& queue, Arena& memory, const ModelSpec& spec, const TrainingTokens& tokens,
           const TapeSettings& settings)
    : queue_(queue),
      memory_(memory),
      settings_(settings),
      spec_(spec),
      ids_(upload(tokens.ids)),
      positions_(upload(tokens.positions)),
      bounds_(upload(tokens.bounds)),
      predicting_(upload(tokens.predicting)),
      targets_(upload(tokens.targets)),
      losses_(memory.take(DType::f32, 1, targets_.columns)) {
  for (size_t next = 1; next < tokens.bounds.size(); ++next) {
    longest_sequence_ =
        std::max<int64_t>(longest_sequence_, tokens.bounds[next] - tokens.bounds[next - 1]);
  }
  for (const RopeSpec& rope : spec.ropes) {
    const Tensor frequencies = memory.take(DType::f32, 1, std::ssize(rope.frequencies));
    queue.upload(on_host(rope.frequencies, DType::f32), frequencies);
    rotations_.push_back(wide(2 * frequencies.columns));
    queue.run(RopeAngles{positions_, frequencies, rope.scale, rotations_.back()});
  }
}

Value Tape::embed(const Projection& table, float scale) {
  const auto rescale = [=, this](const Tensor& values) {
    if (scale != 1) queue_.run(Convert{.input = values, .output = values, .scale = scale});
  };
  const Tensor rows = rows_of(table.matrices.front());
  const Value residual = new_value(wide(rows.columns));
  queue_.run(GatherRows{.table = rows, .indices = ids_, .output = residual.tensor});
  rescale(residual.tensor);

  // Its memory is taken now, to outlive the marks that follow.
  const Tensor gradient = gradients_[residual.id] = wide(rows.columns);
  if (settings_.loss_scale) queue_.run(Clear{gradient});
  steps_.emplace_back([=, this](const Gradients& gradients) {
    rescale(gradient);
    scatter(residual, ids_, rows, spec_.padding_id, gradients);
  });
  return residual;
}

Value Tape::add_positions(const Value& residual, const Matrix& table) {
  queue_.run(GatherRows{rows_of(table), positions_, /*accumulate=*/true, residual.tensor});
  steps_.emplace_back([=, this](const Gradients& gradients) {
    scatter(residual, positions_, rows_of(table), std::nullopt, gradients);
  });
  return residual;
}

Value Tape::linear(const Value& input, const Projection& projection, const Fused& fused) {
  const MatrixShape& shape = projection.matrices.front().shape;
  const Value operand = fused.norm.kind == NormKind::none ? input : normalize(input, fused.norm);
  const Value sums = new_value(narrow(shape.rows()));
  multiply(operand, projection, {}, sums);
  const bool is_done = fused.activation == Activation::none && !shape.gated;
  return is_done ? sums : activate(sums, fused.activation, shape.outputs);
}

// The old residual is not overwritten, as the gradient of a norm needs its input.
Value Tape::add_linear(const Value& residual, const Value& input, const Projection& projection) {
  const Value sum{wide(residual.tensor.columns), residual.id};
  multiply(input, projection, residual.tensor, sum);
  return sum;
}

Value Tape::add_normalized(const Value& residual, const Value& input, const Norm& norm) {
  const Value sum{wide(residual.tensor.columns), residual.id};
  queue_.run(Convert{.input = residual.tensor, .output = sum.tensor});
  const Mark start = mark();
  queue_.run(Convert{normalized(input.tensor, norm), /*accumulate=*/true, sum.tensor});
  forget(start);
  steps_.emplace_back([=, this](const Gradients& gradients) {
    normalize_gradient(input, norm, gradient_of(sum), gradients);
  });
  return sum;
}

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
    const Tensor input_gradient = narrow(input.tensor.columns);
    const Heads gradient(input_gradient, heads);
    queue_.run(SelfAttentionGradient{attention, gradient_of(output), gradient.queries,
                                     gradient.keys, gradient.values});
    unposition(parts.queries, heads.query_norm, gradient.queries, gradients);
    unposition(parts.keys, heads.key_norm, gradient.keys, gradients);
    add_gradient(input, input_gradient);
  });
  return output;
}

void Tape::predict(const Value& residual, const Norm& norm, const Projection& head) {
  const Value selected =
      new_value(memory_.take(DType::f32, predicting_.columns, residual.tensor.columns));
  queue_.run(
      GatherRows{.table = residual.tensor, .indices = predicting_, .output = selected.tensor});
  const Tensor operand = normalized(selected.tensor, norm);
  if (!settings_.loss_scale) {
    score(operand, head, {});
    return;
  }
  steps_.emplace_back([=, this](const Gradients& gradients) {
    normalize_gradient(selected, norm, score(operand, head, gradients), gradients);
    queue_.run(ScatterRows{gradients_[selected.id], predicting_, gradients_[residual.id]});
  });
}

void Tape::unwind(Mark mark, const Gradients& gradients) {
  if (ids_.empty()) {
    if (!gradients.accumulate) queue_.run(Clear{gradients.values});
  } else {
    for (size_t step = steps_.size(); step > mark.steps; --step) {
      steps_[step - 1](gradients);
    }
  }
  forget(mark);
}

Value Tape::keep_only_result(const std::function<Value()>& work) {
  const Tensor kept = wide(spec_.hidden);
  const Mark start = mark();
  const Value result = work();
  queue_.run(Convert{.input = result.tensor, .output = kept});
  forget(start);
  return {kept, result.id};
}

Tensor Tape::upload(const std::vector<int32_t>& values) {
  const Tensor uploaded = memory_.take(DType::i32, 1, std::ssize(values));
  if (!values.empty()) queue_.upload(on_host(values, DType::i32), uploaded);
  return uploaded;
}

void Tape::forget(Mark mark) {
  steps_.resize(mark.steps);
  gradients_.resize(mark.values);
  memory_.rewind(mark.used_bytes);
}

Value Tape::new_value(const Tensor& tensor) {
  gradients_.emplace_back();
  return {tensor, std::ssize(gradients_) - 1};
}

void Tape::add_gradient(const Value& value, const Tensor& gradient) {
  Tensor& sum = gradients_[value.id];
  if (sum.empty()) {
    sum = gradient;
    return;
  }
  if (sum.dtype != DType::f32) {
    const Tensor first = std::exchange(sum, wide(sum.columns));
    queue_.run(Convert{.input = first, .output = sum});
  }
  queue_.run(Convert{gradient, /*accumulate=*/true, sum});
}

Tensor Tape::gradient_of(const Value& value) {
  const Tensor sum = gradients_[value.id];
  if (!sum.empty() && sum.dtype == settings_.dtype) return sum;
  const Tensor gradient = narrow(value.tensor.columns);
  if (sum.empty()) {
    queue_.run(Clear{gradient});
  } else {
    queue_.run(Convert{.input = sum, .output = gradient});
  }
  return gradient;
}

void Tape::scatter(const Value& residual, const Tensor& indices, const Tensor& table,
                   std::optional<int64_t> spared_row, const Gradients& gradients) {
  const Tensor kept = memory_.take(DType::f32, spared_row ? 1 : 0, table.columns);
  const Tensor gradient = gradients.of(table);
  if (gradient.empty()) return;
  invariant(gradients.accumulate, "a table's gradient is added to");
  const int64_t row = spared_row.value_or(0);
  const Tensor spared = gradient.slice_rows({row, row + kept.rows});
  queue_.run(Convert{.input = spared, .output = kept});
  queue_.run(ScatterRows{gradients_[residual.id], indices, gradient});
  queue_.run(Convert{.input = kept, .output = spared});
}

Tensor Tape::normalized(const Tensor& input, const Norm& norm) {
  const Tensor output = memory_.take(settings_.dtype, input.rows, input.columns);
  queue_.run(Normalize{input, norm, output});
  return output;
}

Value Tape::normalize(const Value& input, const Norm& norm) {
  const Value output = new_value(normalized(input.tensor, norm));
  steps_.emplace_back([=, this](const Gradients& gradients) {
    normalize_gradient(input, norm, gradient_of(output), gradients);
  });
  return output;
}

void Tape::normalize_gradient(const Value& input, const Norm& norm, const Tensor& output_gradient,
                              const Gradients& gradients) {
  const Tensor& rows = input.tensor;
  const Tensor sum = gradients_[input.id];
  // The kernel adds to a residual's gradient by itself.
  const bool adds = !sum.empty() && rows.dtype == DType::f32;
  const Tensor gradient = adds ? sum : memory_.take(rows.dtype, rows.rows, rows.columns);
  run_with_weights({rows, norm, output_gradient, gradient, adds}, gradients);
  if (!adds) add_gradient(input, gradient);
}

void Tape::run_with_weights(NormalizeGradient kernel, const Gradients& gradients) {
  kernel.weight_gradient = gradients.of(kernel.norm.weight);
  kernel.bias_gradient = gradients.of(kernel.norm.bias);
  kernel.accumulate_weights = gradients.accumulate;
  queue_.run(kernel);
}

Value Tape::activate(const Value& input, Activation activation, int64_t columns) {
  const Value output = new_value(narrow(columns));
  queue_.run(Activate{input.tensor, activation, output.tensor});
  steps_.emplace_back([=, this](const Gradients& /*gradients*/) {
    const Tensor gradient = narrow(input.tensor.columns);
    queue_.run(ActivateGradient{input.tensor, activation, gradient_of(output), gradient});
    add_gradient(input, gradient);
  });
  return output;
}

void Tape::multiply(const Value& input, const Projection& projection, const Tensor& addend,
                    const Value& output) {
  const Tensor weights = rows_of(projection.matrices.front());
  queue_.run(Matmul{{input.tensor}, {weights}, 1, projection.bias, addend, output.tensor});
  std::vector<Tensor> reduced;
  for (const Adapter& adapter : projection.adapters) {
    reduced.push_back(narrow(adapter.a.rows));
    const Tensor part = output.tensor.slice_columns(adapter.outputs);
    queue_.run(Matmul{.left = {input.tensor}, .right = {adapter.a}, .output = reduced.back()});
    queue_.run(Matmul{{reduced.back()}, {adapter.b}, adapter.scale, {}, part, part});
  }

  steps_.emplace_back([=, this](const Gradients& gradients) {
    const Tensor output_gradient = gradient_of(output);
    const Tensor gradient = narrow(input.tensor.columns);
    queue_.run(Matmul{.left = {output_gradient}, .right = {weights, true}, .output = gradient});
    multiply_gradient(input.tensor, weights, output_gradient, 1, gradients);
    queue_.run(ColumnSums{output_gradient, gradients.accumulate, gradients.of(projection.bias)});

    for (size_t index = 0; index < reduced.size(); ++index) {
      const auto& [a, b, scale, outputs] = projection.adapters[index];
      const Tensor part = output_gradient.slice_columns(outputs);
      const Tensor reduced_gradient = narrow(a.rows);
      queue_.run(Matmul{{part}, {b, true}, scale, {}, {}, reduced_gradient});
      queue_.run(Matmul{{reduced_gradient}, {a, true}, 1, {}, gradient, gradient});
      multiply_gradient(reduced[index], b, part, scale, gradients);
      multiply_gradient(input.tensor, a, reduced_gradient, 1, gradients);
    }
    add_gradient(input, gradient);
  });
}

void Tape::multiply_gradient(const Tensor& input, const Tensor& weights,
                             const Tensor& output_gradient, float scale,
                             const Gradients& gradients) {
  const Tensor gradient = gradients.of(weights);
  if (gradient.empty()) return;
  queue_.run(Matmul{.left = {output_gradient, true},
                    .right = {input, true},
                    .scale = scale,
                    .addend = gradients.accumulate ? gradient : Tensor{},
                    .output = gradient});
}

Tensor Tape::score(const Tensor& input, const Projection& head, const Gradients& gradients) {
  const Tensor weights = rows_of(head.matrices.front());
  const int64_t most_rows = std::min(input.rows, settings_.logit_rows);
  // Aligned rows keep the fast products open to a vocabulary of any size.
  const auto for_vocabulary = [&](DType dtype) {
    return memory_.take(dtype, most_rows, round_up(weights.rows, 32))
        .slice_columns({0, weights.rows});
  };
  const Tensor logits = for_vocabulary(DType::f32);
  const Tensor logit_gradient = for_vocabulary(settings_.dtype);
  const Tensor input_gradient = memory_.take(settings_.dtype, input.rows, input.columns);

  const int64_t chunks = divide_up(input.rows, settings_.logit_rows);
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const Range rows{input.rows * chunk / chunks, input.rows * (chunk + 1) / chunks};
    const Tensor part = input.slice_rows(rows);
    CrossEntropy loss{.logits = logits.slice_rows({0, rows.size()}),
                      .targets = targets_.slice_columns(rows),
                      .scale = settings_.loss_scale.value_or(0),
                      .losses = losses_.slice_columns(rows)};
    if (settings_.loss_scale) loss.gradient = logit_gradient.slice_rows({0, rows.size()});
    queue_.run(Matmul{.left = {part}, .right = {weights}, .output = loss.logits});
    queue_.run(loss);
    if (!settings_.loss_scale) continue;
    queue_.run(Matmul{.left = {loss.gradient},
                      .right = {weights, true},
                      .output = input_gradient.slice_rows(rows)});
    multiply_gradient(part, weights, loss.gradient, 1, gradients);
  }
  return input_gradient;
}

}  // namespace shardlm
