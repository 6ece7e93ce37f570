#include "model/tape.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace shardlm {
namespace {

Tensor rows_of(const Matrix& matrix) {
  const MatrixShape& shape = matrix.shape;
  return Tensor::dense(matrix.data, activation_dtype(shape.format), shape.rows(), shape.columns);
}

template <class Element>
Tensor on_host(const std::vector<Element>& values, DType dtype) {
  return Tensor::dense(const_cast<Element*>(values.data()), dtype, 1, std::ssize(values));
}

struct Heads {
  Heads(const Tensor& qkv, const AttentionSpec& spec) {
    const int64_t key_start = spec.query_heads * spec.head_dim;
    const int64_t value_start = key_start + (spec.kv_heads * spec.head_dim);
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
      padding_id_(spec.padding_id),
      ids_(upload(tokens.ids)),
      positions_(upload(tokens.positions)),
      bounds_(upload(tokens.bounds)),
      predicting_(upload(tokens.predicting)),
      targets_(upload(tokens.targets)),
      losses_(memory.take(DType::f32, 1, targets_.columns)),
      residual_gradient_(wide(spec.hidden)) {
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

Tensor Tape::embed_tokens(const Projection& table, float scale) {
  const auto rescale = [=, this](const Tensor& values) {
    if (scale != 1) queue_.run(Convert{.input = values, .output = values, .scale = scale});
  };
  const Tensor residual = wide(table.matrix.shape.columns);
  queue_.run(GatherRows{.table = rows_of(table.matrix), .indices = ids_, .output = residual});
  rescale(residual);
  steps_.emplace_back([=, this](const Gradients& gradients) {
    rescale(residual_gradient_);
    scatter(ids_, rows_of(table.matrix), padding_id_, gradients);
  });
  return residual;
}

Tensor Tape::add_positions(const Tensor& residual, const Matrix& table) {
  queue_.run(GatherRows{rows_of(table), positions_, /*accumulate=*/true, residual});
  steps_.emplace_back([=, this](const Gradients& gradients) {
    scatter(positions_, rows_of(table), std::nullopt, gradients);
  });
  return residual;
}

Tensor Tape::project(const Tensor& input, const Norm& norm, const Projection& projection) {
  const Tensor normalized = normalize(input, norm);
  steps_.emplace_back([=, this](const Gradients& gradients) {
    unnormalize({.input = input,
                 .norm = norm,
                 .output_gradient = branch_gradient_,
                 .input_gradient = residual_gradient_,
                 .accumulate_input = true},
                gradients);
  });
  const Tensor output = narrow(projection.matrix.shape.rows());
  multiply(normalized, projection, {}, output);
  return output;
}

Tensor Tape::attend(const Tensor& qkv, const AttentionWeights& weights, int64_t /*layer*/) {
  const AttentionSpec& spec = weights.spec;
  const Tensor rotation = spec.rope ? rotations_.at(*spec.rope) : Tensor{};
  const auto rotate = [this, rotation, head_dim = spec.head_dim](const Tensor& heads,
                                                                 bool reverse) {
    if (!rotation.empty()) queue_.run(Rotate{heads, head_dim, rotation, reverse});
  };
  const auto position = [&](const Tensor& heads, const Norm& norm) {
    const Tensor positioned = norm.kind == NormKind::none ? heads : normalize(heads, norm);
    rotate(positioned, /*reverse=*/false);
    return positioned;
  };
  const auto unposition = [this, rotate](const Tensor& heads, const Norm& norm,
                                         const Tensor& gradient, const Gradients& gradients) {
    rotate(gradient, /*reverse=*/true);
    if (norm.kind == NormKind::none) return;
    unnormalize(
        {.input = heads, .norm = norm, .output_gradient = gradient, .input_gradient = gradient},
        gradients);
  };

  const Heads heads(qkv, spec);
  const SelfAttention attention{
      .queries = position(heads.queries, weights.query_norm),
      .keys = position(heads.keys, weights.key_norm),
      .values = heads.values,
      .head_dim = spec.head_dim,
      .scale = spec.scale,
      .window = spec.window,
      .bounds = bounds_,
      .longest_sequence = longest_sequence_,
      .output = narrow(heads.queries.columns),
      .log_sums = memory_.take(DType::f32, spec.query_heads, qkv.rows),
  };
  queue_.run(attention);

  steps_.emplace_back([=, this](const Gradients& gradients) {
    const Tensor qkv_gradient = narrow(qkv.columns);
    const Heads gradient(qkv_gradient, weights.spec);
    queue_.run(SelfAttentionGradient{attention, branch_gradient_, gradient.queries, gradient.keys,
                                     gradient.values});
    unposition(heads.queries, weights.query_norm, gradient.queries, gradients);
    unposition(heads.keys, weights.key_norm, gradient.keys, gradients);
    branch_gradient_ = qkv_gradient;
  });
  return attention.output;
}

Tensor Tape::project_and_activate(const Tensor& input, const Norm& norm,
                                  const Projection& projection, Activation activation) {
  const Tensor projected = project(input, norm, projection);
  const Tensor output = narrow(projection.matrix.shape.outputs);
  queue_.run(Activate{projected, activation, output});
  steps_.emplace_back([=, this](const Gradients& /*gradients*/) {
    const Tensor gradient = narrow(projected.columns);
    queue_.run(ActivateGradient{projected, activation, branch_gradient_, gradient});
    branch_gradient_ = gradient;
  });
  return output;
}

Tensor Tape::add_projection(const Tensor& residual, const Tensor& input,
                            const Projection& projection, const Norm& norm) {
  // The gradient of the branch's first norm needs the old residual, so it is not overwritten.
  const Tensor output = wide(residual.columns);
  if (norm.kind == NormKind::none) {
    multiply(input, projection, residual, output);
  } else {
    const Tensor branch = narrow(residual.columns);
    multiply(input, projection, {}, branch);
    queue_.run(Convert{.input = residual, .output = output});
    add_normalized(branch, norm, output);
  }
  steps_.emplace_back([this](const Gradients& /*gradients*/) {
    branch_gradient_ = narrow(residual_gradient_.columns);
    queue_.run(Convert{.input = residual_gradient_, .output = branch_gradient_});
  });
  return output;
}

Tensor Tape::recur(const Tensor& residual, const Norm& /*norm*/, const DeltaNetWeights& /*weights*/,
                   int64_t /*layer*/) {
  invariant(false, "training refuses recurrent layers beforehand");
  return residual;
}

Tensor Tape::add_experts(const Tensor& residual, const Norm& /*norm*/,
                         const ExpertsWeights& /*weights*/) {
  invariant(false, "training refuses experts beforehand");
  return residual;
}

void Tape::predict(const Tensor& residual, const Norm& norm, const Projection& head) {
  const Tensor selected = memory_.take(DType::f32, predicting_.columns, residual.columns);
  queue_.run(GatherRows{.table = residual, .indices = predicting_, .output = selected});
  const Tensor normalized = normalize(selected, norm);
  if (!settings_.loss_scale) {
    score(normalized, head, {});
    return;
  }
  steps_.emplace_back([=, this](const Gradients& gradients) {
    const Tensor selected_gradient = memory_.take(DType::f32, selected.rows, selected.columns);
    unnormalize({.input = selected,
                 .norm = norm,
                 .output_gradient = score(normalized, head, gradients),
                 .input_gradient = selected_gradient},
                gradients);
    queue_.run(Clear{residual_gradient_});
    queue_.run(ScatterRows{selected_gradient, predicting_, residual_gradient_});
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

Tensor Tape::keep_only_result(const std::function<Tensor()>& work) {
  const Tensor kept = wide(residual_gradient_.columns);
  const Mark start = mark();
  queue_.run(Convert{.input = work(), .output = kept});
  forget(start);
  return kept;
}

Tensor Tape::upload(const std::vector<int32_t>& values) {
  const Tensor uploaded = memory_.take(DType::i32, 1, std::ssize(values));
  if (!values.empty()) queue_.upload(on_host(values, DType::i32), uploaded);
  return uploaded;
}

void Tape::forget(Mark mark) {
  steps_.resize(mark.steps);
  memory_.rewind(mark.used_bytes);
}

void Tape::scatter(const Tensor& indices, const Tensor& table, std::optional<int64_t> spared_row,
                   const Gradients& gradients) {
  const Tensor kept = memory_.take(DType::f32, spared_row ? 1 : 0, table.columns);
  const Tensor gradient = gradients.of(table);
  if (gradient.empty()) return;
  invariant(gradients.accumulate, "a table's gradient is added to");
  const int64_t row = spared_row.value_or(0);
  const Tensor spared = gradient.slice_rows({row, row + kept.rows});
  queue_.run(Convert{.input = spared, .output = kept});
  queue_.run(ScatterRows{residual_gradient_, indices, gradient});
  queue_.run(Convert{.input = kept, .output = spared});
}

Tensor Tape::normalize(const Tensor& input, const Norm& norm) {
  const Tensor output = memory_.take(settings_.dtype, input.rows, input.columns);
  queue_.run(Normalize{input, norm, output});
  return output;
}

void Tape::add_normalized(const Tensor& branch, const Norm& norm, const Tensor& sum) {
  const Mark start = mark();
  queue_.run(Convert{.input = normalize(branch, norm), .accumulate = true, .output = sum});
  forget(start);
  steps_.emplace_back([=, this](const Gradients& gradients) {
    unnormalize({.input = branch,
                 .norm = norm,
                 .output_gradient = branch_gradient_,
                 .input_gradient = branch_gradient_},
                gradients);
  });
}

void Tape::unnormalize(NormalizeGradient kernel, const Gradients& gradients) {
  kernel.weight_gradient = gradients.of(kernel.norm.weight);
  kernel.bias_gradient = gradients.of(kernel.norm.bias);
  kernel.accumulate_weights = gradients.accumulate;
  queue_.run(kernel);
}

void Tape::multiply(const Tensor& input, const Projection& projection, const Tensor& addend,
                    const Tensor& output) {
  const Tensor weights = rows_of(projection.matrix);
  queue_.run(Matmul{{input}, {weights}, 1, projection.bias, addend, output});
  std::vector<Tensor> reduced;
  for (const Adapter& adapter : projection.adapters) {
    reduced.push_back(narrow(adapter.a.rows));
    const Tensor part = output.slice_columns(adapter.outputs);
    queue_.run(Matmul{.left = {input}, .right = {adapter.a}, .output = reduced.back()});
    queue_.run(Matmul{{reduced.back()}, {adapter.b}, adapter.scale, {}, part, part});
  }

  steps_.emplace_back([=, this](const Gradients& gradients) {
    const Tensor output_gradient = std::exchange(branch_gradient_, narrow(input.columns));
    queue_.run(
        Matmul{.left = {output_gradient}, .right = {weights, true}, .output = branch_gradient_});
    multiply_gradient(input, weights, output_gradient, 1, gradients);
    queue_.run(ColumnSums{output_gradient, gradients.accumulate, gradients.of(projection.bias)});

    for (size_t index = 0; index < reduced.size(); ++index) {
      const auto& [a, b, scale, outputs] = projection.adapters[index];
      const Tensor part = output_gradient.slice_columns(outputs);
      const Tensor reduced_gradient = narrow(a.rows);
      queue_.run(Matmul{{part}, {b, true}, scale, {}, {}, reduced_gradient});
      queue_.run(Matmul{{reduced_gradient}, {a, true}, 1, {}, branch_gradient_, branch_gradient_});
      multiply_gradient(reduced[index], b, part, scale, gradients);
      multiply_gradient(input, a, reduced_gradient, 1, gradients);
    }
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
  const Tensor weights = rows_of(head.matrix);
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
