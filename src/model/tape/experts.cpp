// The tape's mixture of experts. The host waits to learn how many tokens chose each expert, so each
// is an ordinary projection of the rows that chose it.
#include <algorithm>

#include "model/tape/tape.h"

namespace shardlm {
namespace {

int64_t highest_rank(const GroupedProjection& group) {
  int64_t rank = 0;
  for (const Projection& expert : group.whole) {
    rank = std::max(rank, Products::rank_of(expert));
  }
  return rank;
}

// Among all the choices. A rehearsal has none to read.
Range choices_of(const GroupedProjection& group, std::span<const int32_t> bounds, int64_t tokens) {
  if (bounds.empty()) return {0, group.choices * tokens};
  return {bounds[group.experts.begin], bounds[group.experts.end]};
}

}  // namespace

struct Tape::ExpertPart {
  const Projection& projection;
  // Among the group's choices.
  Range rows;
  // Those that made them, in order.
  Tensor tokens;

  ProductInput input(const Tensor& own_rows, const Tensor& all_reduced) const {
    return {own_rows,
            all_reduced.slice_rows(rows).slice_columns({0, Products::rank_of(projection)})};
  }
};

Choices Tape::route(const Value& scores, Route kernel, const Tensor& expert_scales) {
  const int64_t experts = scores.tensor.columns;
  const int64_t routed = experts - kernel.shared;
  const int64_t count = ids_.columns * (kernel.chosen + kernel.shared);
  kernel.scores = wide(experts);
  kernel.choices = {memory_.take(DType::i32, 1, experts + 1), memory_.take(DType::i32, 1, count),
                    memory_.take(DType::f32, 1, count)};
  queue_.run(Convert{.input = scores.tensor, .output = kernel.scores});
  queue_.run(kernel);
  expert_loads_.resize(routed);
  choice_bounds_ = download_bounds(queue_, kernel.choices);
  for (int64_t expert = 0; expert < routed && !choice_bounds_.empty(); ++expert) {
    expert_loads_[expert] += choice_bounds_[expert + 1] - choice_bounds_[expert];
  }

  choice_weights_ = new_value(kernel.choices.weights);
  const Tensor weight_gradient = gradients_.back() = memory_.take(DType::f32, 1, count);
  steps_.emplace_back([=, this](const Gradients& /*gradients*/) {
    const Tensor costs =
        memory_.take(DType::f32, 1, routed).slice_columns({0, std::ssize(expert_costs_)});
    if (!costs.empty()) {
      queue_.upload(Tensor::dense(expert_costs_.data(), DType::f32, 1, costs.columns), costs);
    }
    const Tensor gradient = wide(experts);
    queue_.run(RouteGradient{kernel, weight_gradient, costs, token_costs_, gradient});
    add_gradient(scores, gradient);
  });
  if (expert_scales.empty()) return kernel.choices;

  const ScaleChoices scaling{kernel.choices, expert_scales, memory_.take(DType::f32, 1, count)};
  queue_.run(scaling);
  steps_.emplace_back([=, this](const Gradients& gradients) {
    const Tensor by_token = wide(experts);
    queue_.run(ScaleChoicesGradient{scaling, weight_gradient, by_token});
    queue_.run(ColumnSums{by_token, gradients.accumulate, gradients.of(expert_scales)});
  });
  return {kernel.choices.bounds, kernel.choices.tokens, scaling.weights};
}

Value Tape::grouped_linear(const Value& input, const GroupedProjection& projection,
                           const Choices& choices, const Fused& fused) {
  const std::vector<int32_t> bounds = choice_bounds_;
  const Value operand = operand_of(input, fused.norm);
  const int64_t rows = projection.choices * ids_.columns;
  const int64_t outputs = projection.outputs.total();
  const Value sums = new_value(memory_.take(settings_.dtype, rows, 2 * outputs));
  const Tensor reduced = memory_.take(settings_.dtype, rows, highest_rank(projection));
  const auto select = [=, this](const ExpertPart& part) {
    const Tensor own = memory_.take(settings_.dtype, part.rows.size(), operand.tensor.columns);
    queue_.run(SelectRows{operand.tensor, part.tokens, own});
    return part.input(own, reduced);
  };
  for_each_expert(projection, choices.tokens, bounds, [&](const ExpertPart& part) {
    products_.multiply(part.projection, select(part), {}, sums.tensor.slice_rows(part.rows));
  });

  steps_.emplace_back([=, this, &projection](const Gradients& gradients) {
    const Tensor output_gradient = gradient_of(sums);
    const Tensor gradient = wide(operand.tensor.columns);
    queue_.run(Clear{gradient});
    for_each_expert(projection, choices.tokens, bounds, [&](const ExpertPart& part) {
      const Tensor own = memory_.take(settings_.dtype, part.rows.size(), gradient.columns);
      differentiate_expert(part, select(part), output_gradient.slice_rows(part.rows), own,
                           gradients);
      queue_.run(ScatterRows{own, part.tokens, gradient});
    });
    add_gradient(operand, gradient);
  });
  return activate(sums, fused.activation, outputs);
}

// The choices' weights go on the narrow side of the product, so its outputs need not be kept.
Value Tape::add_grouped_linear(const Value& residual, const Value& input,
                               const GroupedProjection& projection, const Choices& choices) {
  if (!projection.whole.front().training.biases.front().empty()) {
    return add_biased_experts(residual, input, projection, choices);
  }
  const Tensor& values = input.tensor;
  const std::vector<int32_t> bounds = choice_bounds_;
  const Range own_choices = choices_of(projection, bounds, ids_.columns);
  const Tensor weights = choices.weights.slice_columns(own_choices);
  const Tensor weight_gradient = gradients_[choice_weights_.id].slice_columns(own_choices);
  const Tensor reduced = memory_.take(settings_.dtype, values.rows, highest_rank(projection));
  const auto weigh = [=, this](const ExpertPart& part) {
    const Tensor own = memory_.take(settings_.dtype, part.rows.size(), values.columns);
    queue_.run(WeighRows{values.slice_rows(part.rows), weights.slice_columns(part.rows), own});
    return part.input(own, reduced);
  };
  const Value sum = next_residual(residual);
  const int64_t outputs = sum.tensor.columns;
  queue_.run(Convert{.input = residual.tensor, .output = sum.tensor});
  for_each_expert(projection, choices.tokens, bounds, [&](const ExpertPart& part) {
    const Tensor own = memory_.take(DType::f32, part.rows.size(), outputs);
    products_.multiply(part.projection, weigh(part), {}, own);
    queue_.run(ScatterRows{own, part.tokens, sum.tensor});
  });

  steps_.emplace_back([=, this, &projection](const Gradients& gradients) {
    const Tensor output_gradient = gradient_of(sum);
    const Tensor gradient = memory_.take(settings_.dtype, values.rows, values.columns);
    for_each_expert(projection, choices.tokens, bounds, [&](const ExpertPart& part) {
      const Tensor own = memory_.take(settings_.dtype, part.rows.size(), outputs);
      queue_.run(SelectRows{output_gradient, part.tokens, own});
      differentiate_expert(part, weigh(part), own, gradient.slice_rows(part.rows), gradients);
    });
    queue_.run(WeighRowsGradient{values, weights, gradient, weight_gradient});
    add_gradient(input, gradient);
  });
  return sum;
}

// A bias is weighed too, so here the weights go on the outputs, which are kept.
Value Tape::add_biased_experts(const Value& residual, const Value& input,
                               const GroupedProjection& projection, const Choices& choices) {
  const Tensor& values = input.tensor;
  const std::vector<int32_t> bounds = choice_bounds_;
  const Range own_choices = choices_of(projection, bounds, ids_.columns);
  const Tensor weights = choices.weights.slice_columns(own_choices);
  const Tensor weight_gradient = gradients_[choice_weights_.id].slice_columns(own_choices);
  const Tensor reduced = memory_.take(settings_.dtype, values.rows, highest_rank(projection));
  const Value sum = next_residual(residual);
  const Tensor outputs = memory_.take(settings_.dtype, values.rows, sum.tensor.columns);
  queue_.run(Convert{.input = residual.tensor, .output = sum.tensor});
  for_each_expert(projection, choices.tokens, bounds, [&](const ExpertPart& part) {
    const Tensor own = outputs.slice_rows(part.rows);
    products_.multiply(part.projection, part.input(values.slice_rows(part.rows), reduced), {}, own);
    const Tensor weighed = narrow_like(own);
    queue_.run(WeighRows{own, weights.slice_columns(part.rows), weighed});
    queue_.run(ScatterRows{weighed, part.tokens, sum.tensor});
  });

  steps_.emplace_back([=, this, &projection](const Gradients& gradients) {
    const Tensor output_gradient = gradient_of(sum);
    const Tensor gradient = narrow_like(values);
    for_each_expert(projection, choices.tokens, bounds, [&](const ExpertPart& part) {
      const Tensor own = memory_.take(settings_.dtype, part.rows.size(), outputs.columns);
      queue_.run(SelectRows{output_gradient, part.tokens, own});
      queue_.run(WeighRowsGradient{outputs.slice_rows(part.rows), weights.slice_columns(part.rows),
                                   own, weight_gradient.slice_columns(part.rows)});
      differentiate_expert(part, part.input(values.slice_rows(part.rows), reduced), own,
                           gradient.slice_rows(part.rows), gradients);
    });
    add_gradient(input, gradient);
  });
  return sum;
}

void Tape::for_each_expert(const GroupedProjection& group, const Tensor& tokens,
                           std::span<const int32_t> bounds,
                           const std::function<void(const ExpertPart&)>& visit) {
  const int64_t start = memory_.used_bytes();
  const int64_t first = choices_of(group, bounds, ids_.columns).begin;
  for (int64_t expert = group.experts.begin; expert < group.experts.end; ++expert) {
    // In a rehearsal, every token may choose the expert.
    const Range own =
        bounds.empty() ? Range{0, ids_.columns} : Range{bounds[expert], bounds[expert + 1]};
    visit({group.whole[expert - group.experts.begin], shifted(own, -first),
           tokens.slice_columns(own)});
    memory_.rewind(start);
  }
}

void Tape::differentiate_expert(const ExpertPart& part, const ProductInput& input,
                                const Tensor& output_gradient, const Tensor& input_gradient,
                                const Gradients& gradients) {
  if (part.rows.empty()) {
    for (const Tensor& gradient : gradients.of(part.projection)) {
      if (!gradients.accumulate) queue_.run(Clear{gradient});
    }
    return;
  }
  std::vector<int32_t> segments{0};
  if (gradients.is_on_grid()) {
    // Only the host has the grid, and there the tokens can be read at once.
    const std::span tokens(part.tokens.row<const int32_t>(0), part.tokens.columns);
    for (const int32_t end : segments_) {
      const auto row = static_cast<int32_t>(std::ranges::lower_bound(tokens, end) - tokens.begin());
      if (row > segments.back()) segments.push_back(row);
    }
  }
  products_.differentiate(part.projection, input, output_gradient, input_gradient,
                          {gradients, segments});
}

}  // namespace shardlm
