// An inference step's mixture of experts.
#include <algorithm>

#include "infer/step/inference_pass.h"

namespace shardlm {
namespace {

// An expert's choices, among the step's and among its group's.
struct ExpertRows {
  Range in_step;
  Range in_group;
};

// Only adapters need them on the host, whose wait for them keeps a step from being replayed.
class HostChoices {
 public:
  HostChoices(Queue& queue, const Choices& choices, const GroupedProjection& group)
      : first_expert_(group.experts.begin) {
    if (group.terms.empty() || choices.tokens.data == nullptr) return;
    tokens_.resize(choices.tokens.columns);
    queue.download(choices.tokens,
                   Tensor::dense(tokens_.data(), DType::i32, 1, std::ssize(tokens_)));
    bounds_ = download_bounds(queue, choices);
  }

  // Those that these tokens made. In a rehearsal, every token may choose the expert.
  ExpertRows of(int64_t expert, Range tokens) const {
    if (bounds_.empty()) return {tokens, tokens};
    const auto first_from = [&](int64_t token) {
      return std::lower_bound(tokens_.begin() + bounds_[expert],
                              tokens_.begin() + bounds_[expert + 1], token) -
             tokens_.begin();
    };
    const Range own{first_from(tokens.begin), first_from(tokens.end)};
    return {own, shifted(own, -bounds_[first_expert_])};
  }

 private:
  int64_t first_expert_;
  std::vector<int32_t> bounds_;
  std::vector<int32_t> tokens_;
};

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
    const HostChoices made(resources_.queue, choices, projection);
    for (const auto& [expert, terms] : projection.terms) {
      for_each_term(terms, tokens.rows, [&](const LowRankTerm& term, Range adapted) {
        const ExpertRows rows = made.of(expert, adapted);
        if (rows.in_step.empty()) return;
        const Tensor selected = take_sums(rows.in_step.size(), tokens.columns);
        run(SelectRows{tokens, choices.tokens.slice_columns(rows.in_step), selected});
        add_term(selected, fused.norm, term, sums.slice_rows(rows.in_group));
      });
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
  const HostChoices made(resources_.queue, choices, projection);
  for (const auto& [expert, terms] : projection.terms) {
    const Range all = made.of(expert, {0, own.rows}).in_group;
    for_each_term(terms, own.rows, [&](const LowRankTerm& term, Range adapted) {
      const Range rows = made.of(expert, adapted).in_group;
      if (rows.empty()) return;
      const Tensor reduced = take_operand(all.size(), term.a.shape.outputs);
      // The kernel takes all of an expert's choices, so other adapters' tokens add zeros.
      if (rows.size() < all.size()) run(Clear{reduced});
      run(Linear{.input = input.tensor.slice_rows(rows),
                 .weights = term.a,
                 .output = reduced.slice_rows(shifted(rows, -all.begin))});
      run(ExpertsDown{reduced, {&term.parts.front().b, 1}, choices.of({expert, expert + 1}), own});
    });
  }
  return residual;
}

}  // namespace shardlm
