// An inference step's mixture of experts.
#include "infer/step/inference_pass.h"

namespace shardlm {
namespace {

// An expert's choices, among the step's and among its group's.
struct ExpertRows {
  Range in_step;
  Range in_group;
};

// Only adapters need them on the host, whose wait for them keeps a step from being replayed.
std::vector<int32_t> bounds_for_terms(Queue& queue, const Choices& choices,
                                      const GroupedProjection& group) {
  return group.terms.empty() ? std::vector<int32_t>{} : download_bounds(queue, choices);
}

// In a rehearsal there are no bounds, and every token may choose the expert.
ExpertRows rows_of_expert(std::span<const int32_t> bounds, const GroupedProjection& group,
                          int64_t expert, int64_t tokens) {
  if (bounds.empty()) return {{0, tokens}, {0, tokens}};
  const Range own{bounds[expert], bounds[expert + 1]};
  return {own, shifted(own, -bounds[group.experts.begin])};
}

}  // namespace

Choices InferencePass::route(const Value& scores, Route kernel, const Tensor& expert_scales) {
  kernel.scores = scores.tensor;
  const int64_t choices = kernel.scores.rows * (kernel.chosen + kernel.shared);
  kernel.choices = {scratch_.take(DType::i32, 1, kernel.scores.columns + 1),
                    scratch_.take(DType::i32, 1, choices), take_sums(1, choices)};
  run(kernel);
  if (!expert_scales.empty())
    run(ScaleChoices{kernel.choices, expert_scales, kernel.choices.weights});
  return kernel.choices;
}

Value InferencePass::grouped_linear(const Value& input, const GroupedProjection& projection,
                                    const Choices& choices, const Fused& fused) {
  const Tensor& tokens = input.tensor;
  const Tensor output = take_operand(projection.choices * tokens.rows, projection.outputs.total());
  const Tensor own = own_columns(output, projection.outputs);
  const Choices own_choices = choices.of(projection.experts);
  if (projection.matrices.front().shape.gated) {
    run(ExpertsUp{tokens, fused.norm, projection.matrices, fused.activation, own_choices, own,
                  projection.biases});
  } else if (!own.empty()) {
    const Tensor sums = take_sums(own.rows, 2 * own.columns);
    const int64_t first_columns = projection.matrices.front().shape.outputs;
    run(ExpertsUp{tokens, fused.norm, projection.matrices, Activation::none, own_choices,
                  sums.slice_columns({0, first_columns}), projection.biases});
    if (!projection.values.empty()) {
      run(ExpertsUp{tokens, fused.norm, projection.values, Activation::none, own_choices,
                    sums.slice_columns({first_columns, sums.columns}), projection.value_biases});
    }
    const int64_t start = scratch_.used_bytes();
    const std::vector<int32_t> bounds = bounds_for_terms(resources_.queue, choices, projection);
    for (const auto& [expert, term] : projection.terms) {
      const ExpertRows rows = rows_of_expert(bounds, projection, expert, tokens.rows);
      if (rows.in_step.empty()) continue;
      const Tensor selected = take_sums(rows.in_step.size(), tokens.columns);
      run(SelectRows{tokens, choices.tokens.slice_columns(rows.in_step), selected});
      add_term(selected, fused.norm, term, sums.slice_rows(rows.in_group));
      scratch_.rewind(start);
    }
    activate(sums, fused.activation, own);
  }
  return {output};
}

Value InferencePass::add_grouped_linear(const Value& residual, const Value& input,
                                        const GroupedProjection& projection,
                                        const Choices& choices) {
  const Tensor own = own_columns(residual.tensor, projection.outputs);
  run(ExpertsDown{input.tensor, projection.matrices, choices.of(projection.experts), own,
                  projection.biases});
  const int64_t start = scratch_.used_bytes();
  const std::vector<int32_t> bounds = bounds_for_terms(resources_.queue, choices, projection);
  for (const auto& [expert, term] : projection.terms) {
    const Range rows = rows_of_expert(bounds, projection, expert, own.rows).in_group;
    if (rows.empty()) continue;
    const Tensor reduced = take_operand(rows.size(), term.a.shape.outputs);
    run(Linear{.input = input.tensor.slice_rows(rows), .weights = term.a, .output = reduced});
    run(ExpertsDown{reduced, {&term.parts.front().b, 1}, choices.of({expert, expert + 1}), own});
    scratch_.rewind(start);
  }
  return residual;
}

}  // namespace shardlm
