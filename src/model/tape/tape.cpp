// The record itself, and the operations that every layer has.
#include "model/tape/tape.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace shardlm {
namespace {

template <class Element>
Tensor on_host(const std::vector<Element>& values, DType dtype) {
  return Tensor::dense(const_cast<Element*>(values.data()), dtype, 1, std::ssize(values));
}

}  // namespace

std::vector<int32_t> TrainingTokens::target_bounds() const {
  std::vector<int32_t> firsts(bounds.size());
  std::ranges::transform(bounds, firsts.begin(), [&](int32_t token) {
    return static_cast<int32_t>(std::ranges::lower_bound(predicting, token) - predicting.begin());
  });
  return firsts;
}

Tape::Tape(Queue& queue, Arena& memory, const ModelSpec& spec, const TrainingTokens& tokens,
           const TapeSettings& settings)
    : queue_(queue),
      memory_(memory),
      settings_(settings),
      spec_(spec),
      tokens_(tokens),
      products_(queue, memory, settings.dtype),
      segments_(cut_into_segments(tokens.bounds, max_segment_rows)),
      ids_(upload(tokens.ids)),
      positions_(upload(tokens.positions)),
      predicting_(upload(tokens.predicting)),
      targets_(upload(tokens.targets)),
      losses_(memory.take(DType::f32, 1, targets_.columns)),
      token_costs_(memory.take(DType::f32, 1, spec.has_experts() ? ids_.columns : 0)) {
  if (!token_costs_.empty()) queue.run(Clear{token_costs_});
  lay_out_sequences();
  lay_out_lent_heads();
}

Value Tape::linear(const Value& input, const Projection& projection, const Fused& fused) {
  const TrainingParts& parts = projection.training;
  const int64_t outputs = count_outputs(projection);
  const Value operand = operand_of(input, fused.norm);
  Value sums = new_value(narrow(outputs));
  multiply(operand, projection, {}, sums);
  if (!parts.output_order.empty()) sums = reorder(sums, parts.output_order);
  const bool is_done = fused.activation == Activation::none && !parts.gated;
  return is_done ? sums : activate(sums, fused.activation, parts.gated ? outputs / 2 : outputs);
}

Value Tape::add_linear(const Value& residual, const Value& input, const Projection& projection) {
  const Value operand = narrowed(input);
  const Value sum = next_residual(residual);
  multiply(operand, projection, residual.tensor, sum);
  return sum;
}

Value Tape::add_normalized(const Value& residual, const Value& input, const Norm& norm) {
  const Value sum = next_residual(residual);
  queue_.run(Convert{.input = residual.tensor, .output = sum.tensor});
  const Mark start = mark();
  queue_.run(Convert{normalized(input.tensor, norm), /*accumulate=*/true, sum.tensor});
  forget(start);
  steps_.emplace_back([=, this](const Gradients& gradients) {
    normalize_gradient(input, norm, gradient_of(sum), gradients);
  });
  return sum;
}

Value Tape::add_scaled(const Value& residual, const Value& input, float scale) {
  const Value sum = next_residual(residual);
  queue_.run(Convert{.input = residual.tensor, .output = sum.tensor});
  queue_.run(Convert{input.tensor, /*accumulate=*/true, sum.tensor, scale});
  steps_.emplace_back([=, this](const Gradients& /*gradients*/) {
    const Tensor gradient = narrow_like(input.tensor);
    queue_.run(Convert{.input = gradients_[sum.id], .output = gradient, .scale = scale});
    add_gradient(input, gradient);
  });
  return sum;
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
  const Tensor kept = wide(spec_.residual_columns());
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

std::vector<float> Tape::download(const Tensor& vector) const {
  std::vector<float> values(vector.columns);
  if (!values.empty()) queue_.download(vector, on_host(values, DType::f32));
  queue_.sync();
  return values;
}

void Tape::forget(Mark mark) {
  steps_.resize(mark.steps);
  gradients_.resize(mark.values);
  if (normalized_ && normalized_->output.id >= mark.values) normalized_.reset();
  memory_.rewind(mark.used_bytes);
}

void Tape::rescale(const Tensor& values, float scale) {
  if (scale != 1) queue_.run(Convert{.input = values, .output = values, .scale = scale});
}

Value Tape::new_value(const Tensor& tensor) {
  gradients_.emplace_back();
  return {tensor, std::ssize(gradients_) - 1};
}

Value Tape::new_sum(int64_t columns) {
  const Value sum = new_value(wide(columns));
  gradients_[sum.id] = wide(columns);
  if (settings_.loss_scale) queue_.run(Clear{gradients_[sum.id]});
  return sum;
}

// The old residual is not overwritten, as the gradient of a norm needs its input.
Value Tape::next_residual(const Value& residual) {
  normalized_.reset();
  return {wide(residual.tensor.columns), residual.id};
}

Tensor Tape::gradient_columns(const Value& value, Range columns) {
  Tensor& gradient = gradients_[value.id];
  if (gradient.empty()) gradient = narrow_like(value.tensor);
  return gradient.slice_columns(columns);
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
  const Tensor gradient = narrow_like(value.tensor);
  if (sum.empty()) {
    queue_.run(Clear{gradient});
  } else {
    queue_.run(Convert{.input = sum, .output = gradient});
  }
  return gradient;
}

Tensor Tape::normalized(const Tensor& input, const Norm& norm) {
  const Tensor output = memory_.take(settings_.dtype, input.rows, input.columns);
  if (norm.kind == NormKind::none) {
    queue_.run(Convert{.input = input, .output = output});
  } else {
    queue_.run(Normalize{input, norm, output});
  }
  return output;
}

// A branch with no norm reads the residual, which is wider than a product's input may be.
Value Tape::narrowed(const Value& input) {
  if (input.tensor.dtype == settings_.dtype) return input;
  const Value output = new_value(narrow_like(input.tensor));
  queue_.run(Convert{.input = input.tensor, .output = output.tensor});
  steps_.emplace_back(
      [=, this](const Gradients& /*gradients*/) { add_gradient(input, gradient_of(output)); });
  return output;
}

Value Tape::operand_of(const Value& input, const Norm& norm) {
  if (norm.kind == NormKind::none) return narrowed(input);
  if (normalized_ && normalized_->input_id == input.id) {
    invariant(normalized_->weight == norm.weight.data, "a branch reads a value through one norm");
    return normalized_->output;
  }
  const Value output = new_value(normalized(input.tensor, norm));
  normalized_ = {input.id, norm.weight.data, output};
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
  const Value output = new_value(memory_.take(settings_.dtype, input.tensor.rows, columns));
  queue_.run(Activate{input.tensor, activation, output.tensor});
  steps_.emplace_back([=, this](const Gradients& /*gradients*/) {
    const Tensor gradient = narrow_like(input.tensor);
    queue_.run(ActivateGradient{input.tensor, activation, gradient_of(output), gradient});
    add_gradient(input, gradient);
  });
  return output;
}

void Tape::multiply(const Value& input, const Projection& projection, const Tensor& addend,
                    const Value& output) {
  const Tensor reduced = narrow(Products::rank_of(projection));
  products_.multiply(projection, {input.tensor, reduced}, addend, output.tensor);
  steps_.emplace_back([=, this, &projection](const Gradients& gradients) {
    const Tensor output_gradient = gradient_of(output);
    const Tensor gradient = narrow(input.tensor.columns);
    products_.differentiate(projection, {input.tensor, reduced}, output_gradient, gradient,
                            {gradients, segments_});
    add_gradient(input, gradient);
  });
}

Value Tape::reorder(const Value& input, std::span<const Range> order) {
  const auto copy = [=, this](const Tensor& natural, const Tensor& ordered, bool goes_back) {
    Range place;
    for (const Range columns : order) {
      place = {place.end, place.end + columns.size()};
      Convert kernel{.input = natural.slice_columns(columns),
                     .output = ordered.slice_columns(place)};
      if (goes_back) std::swap(kernel.input, kernel.output);
      queue_.run(kernel);
    }
  };
  const Value output = new_value(narrow(input.tensor.columns));
  copy(input.tensor, output.tensor, /*goes_back=*/false);
  steps_.emplace_back([=, this](const Gradients& /*gradients*/) {
    const Tensor gradient = narrow(input.tensor.columns);
    copy(gradient, gradient_of(output), /*goes_back=*/true);
    add_gradient(input, gradient);
  });
  return output;
}

}  // namespace shardlm
