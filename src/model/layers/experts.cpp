#include "model/layers/experts.h"

#include <fmt/format.h>
#include <array>

namespace shardlm {
namespace {

void add_expert(const Arranger& arranger, GroupedProjection& group, Projection expert) {
  const int64_t index = group.experts.end++;
  if (arranger.placer().is_for_training()) {
    group.whole.push_back(std::move(expert));
    return;
  }
  if (!expert.terms.empty()) group.terms.emplace(index, std::move(expert.terms));
  group.matrices.push_back(expert.matrices.front());
  if (expert.matrices.size() > 1) group.values.push_back(expert.matrices.back());
  if (expert.bias.empty()) return;
  const int64_t rows = expert.matrices.front().shape.rows();
  group.biases.push_back(expert.bias.slice_columns({0, rows}));
  if (expert.matrices.size() > 1) {
    group.value_biases.push_back(expert.bias.slice_columns({rows, expert.bias.columns}));
  }
}

ExpertBank arrange_bank(const Arranger& arranger, std::span<const DenseMlpSpec> experts,
                        int64_t first, int64_t choices) {
  const auto group_like = [&](const ProjectionSpec& projection) {
    return GroupedProjection{
        .experts = {first, first},
        .choices = choices,
        .outputs = arranger.partition().of_rows(arranger.rows_of(projection.weight))};
  };
  ExpertBank bank{experts[0].activation, group_like(experts[0].up), group_like(experts[0].down)};
  std::vector<ProjectionRows> pairs;
  for (const DenseMlpSpec& expert : experts) {
    pairs.push_back({expert.gate.value(), arranger.own(bank.up.outputs)});
    pairs.push_back({expert.up, arranger.own(bank.up.outputs)});
  }
  for (Projection& up : arranger.placer().stack_pairs(pairs)) {
    add_expert(arranger, bank.up, std::move(up));
  }
  for (const DenseMlpSpec& expert : experts) {
    add_expert(arranger, bank.down,
               arranger.stack({{expert.down, arranger.own(bank.down.outputs)}}));
  }
  return bank;
}

}  // namespace

Value ExpertsWeights::forward(Pass& pass, const Branch& branch) const {
  Value residual = branch.residual;
  if (residual.tensor.empty()) return residual;
  pass.begin_part("experts");
  Value scores = router_norm.kind == NormKind::none
                     ? pass.linear(branch.input, router, {branch.input_norm})
                     : pass.linear(pass.normalize(branch.input, router_norm, 1), router, {});
  if (score_scale != 1) scores = pass.scale(scores, score_scale);
  const Choices choices = pass.route(
      scores, {.shared = shared, .chosen = chosen, .normalizes = normalizes}, expert_scales);

  // Every bank reads the residual before any adds to it.
  std::array<Value, 2> values;
  for (size_t index = 0; index < banks.size(); ++index) {
    const ExpertBank& bank = banks[index];
    values.at(index) =
        pass.grouped_linear(branch.input, bank.up, choices, {branch.input_norm, bank.activation});
    pass.all_gather(values.at(index), bank.up.outputs);
  }
  for (size_t index = 0; index < banks.size(); ++index) {
    residual = pass.add_grouped_linear(residual, values.at(index), banks[index].down, choices);
  }
  pass.all_gather(residual, banks.front().down.outputs);
  return residual;
}

ExpertsWeights ExpertsSpec::arrange(const Arranger& arranger) const {
  const int64_t routed_count = std::ssize(routed);
  std::vector<ProjectionRows> scores{{router, {0, routed_count}}};
  std::vector<DenseMlpSpec> experts = routed;
  if (shared) {
    scores.push_back({shared->score, {0, 1}});
    experts.push_back(shared->mlp);
  }
  ExpertsWeights weights{.router = arranger.stack(scores),
                         .shared = shared ? 1 : 0,
                         .chosen = chosen,
                         .normalizes = normalizes};
  if (arranger.rows_of(experts.front().up.weight) == arranger.rows_of(experts.back().up.weight)) {
    weights.banks = {arrange_bank(arranger, experts, 0, chosen + weights.shared)};
  } else {
    weights.banks = {arrange_bank(arranger, routed, 0, chosen),
                     arrange_bank(arranger, std::span(experts).last(1), routed_count, 1)};
  }
  weights.router_norm = arranger.norm(router_norm);
  weights.score_scale = score_scale;
  weights.expert_scales = arranger.vector(expert_scales);
  return weights;
}

LayerTraits ExpertsSpec::traits() const {
  const DenseMlpSpec& expert = routed.front();
  if (expert.activation == Activation::clamped_silu) {
    return {.name = "clamped experts", .runs_on_gpus = false};
  }
  if (expert.up.bias || expert.down.bias) {
    return {.name = "experts with biases", .runs_on_gpus = false};
  }
  if (expert_scales) return {.name = "scaled experts", .runs_on_gpus = false};
  return {};
}

std::string ExpertsSpec::describe() const {
  return fmt::format("experts {} {} {}", chosen, normalizes, routed.front().describe());
}

}  // namespace shardlm
