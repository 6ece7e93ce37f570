#include "train/batch_runner.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "train/objectives/preferences.h"

namespace shardlm {
namespace {

const ExpertsSpec& first_mixture(const ModelSpec& spec) {
  return *std::ranges::find_if(spec.layers, &LayerSpec::experts)->experts();
}

// `loads` may be those of several ranks end to end, or none.
void add_loads(std::span<const int64_t> loads, std::vector<int64_t>& sums) {
  for (size_t index = 0; index < loads.size(); ++index) {
    sums[index % sums.size()] += loads[index];
  }
}

}  // namespace

BatchRunner::BatchRunner(Strategy& strategy, ShardedModel& model, const ModelSpec& spec,
                         const Corpus& data, const TrainSettings& settings)
    : strategy_(strategy),
      model_(model),
      spec_(spec),
      data_(data),
      balancing_coefficient_(settings.balancing_coefficient) {
  if (data.has_preferences()) {
    objective_ = std::make_unique<Preferences>(settings.dpo_beta.value_or(default_dpo_beta));
  } else {
    objective_ = std::make_unique<NextToken>();
  }
}

BatchTokens BatchRunner::read(std::vector<Example> batch) const {
  BatchTokens tokens{.examples = std::move(batch)};
  tokens.totals.add(tokens.examples);
  for (const MicroBatch& part : strategy_.shard_data(tokens.examples)) {
    // The routers' loss counts every token, also a prompt's second time and those after the last
    // target.
    const bool keeps_all = balancing_coefficient_ != 0;
    const TrainingTokens own = data_.tokens_of(part, keeps_all);
    tokens.parts.push_back(
        {part, data_.has_preferences() && !keeps_all ? share_prompts(own) : own});
  }
  return tokens;
}

void BatchRunner::find_references(const BatchTokens& batch) {
  if (!objective_->lacks_reference(batch.examples)) return;
  for (const MicroBatchTokens& part : batch.parts) {
    score_start(part);
  }
}

void BatchRunner::score_start(const MicroBatchTokens& part) {
  const auto own = sequence_losses(part, model_.evaluate_start(part.tokens));
  objective_->add_references(gather_values<Objective::SequenceLoss>(strategy_, own));
}

void BatchRunner::find_gradients(const BatchTokens& batch, StepReport& report) {
  find_references(batch);
  // Every token's gradient depends on the choices of the whole batch. Those of the first
  // micro-batch come with its own pass, and the others take a forward pass more.
  const bool balances = balancing_coefficient_ != 0;
  std::vector<int64_t> loads(balances ? first_mixture(spec_).routed.size() : 0);
  for (const MicroBatchTokens& part : std::span(batch.parts).subspan(1)) {
    if (balances) add_loads(model_.count_expert_loads(part.tokens), loads);
  }
  std::vector<float> costs;
  const auto find_costs = [&](std::span<const int64_t> first_loads) {
    if (!costs.empty()) return costs;
    add_loads(first_loads, loads);
    return costs = expert_costs(loads);
  };

  Tally own;
  for (const MicroBatchTokens& part : batch.parts) {
    PassGoal goal = objective_->goal(part, batch.totals);
    if (balances) goal.expert_costs = find_costs;
    const PassLosses losses = model_.accumulate_gradients(
        part.tokens, goal, {&part == &batch.parts.front(), &part == &batch.parts.back()});
    objective_->tally(part, losses.targets, own);
    for (const float cost : losses.token_costs) {
      own.balancing_loss.add(cost);
    }
  }

  const ExactSum squares = sum_over_ranks(strategy_, model_.parameters().finish_gradients());
  report.grad_norm = std::sqrt(squares.total());
  const Tally tally = sum_over_ranks(strategy_, own);
  const Scores found = objective_->scores(tally, batch.totals);
  report.loss = found.loss + tally.balancing_loss.total();
  report.preferences = found.preferences;
  if (balances) report.aux_loss = tally.balancing_loss.total() / balancing_coefficient_;
}

bool BatchRunner::evaluate(const BatchTokens& batch, Tally& own,
                           const std::function<bool()>& goes_on) {
  const bool lacks_reference = objective_->lacks_reference(batch.examples);
  for (const MicroBatchTokens& part : batch.parts) {
    if (!goes_on()) return false;
    if (lacks_reference) score_start(part);
    objective_->tally(part, model_.evaluate(part.tokens), own);
    // Ranks that share no weights would otherwise drift apart, past a wait's deadline.
    strategy_.barrier();
  }
  return true;
}

Scores BatchRunner::scores(const Tally& own, const BatchTotals& totals) {
  return objective_->scores(sum_over_ranks(strategy_, own), totals);
}

// As in transformers, the loss is the count of experts times the sum, over them, of the mean number
// of times that a token chooses the expert in a layer, times its mean probability.
std::vector<float> BatchRunner::expert_costs(std::span<const int64_t> own_loads) {
  std::vector<int64_t> loads(own_loads.size());
  add_loads(gather_values<int64_t>(strategy_, own_loads), loads);
  const auto rows = static_cast<double>(std::reduce(loads.begin(), loads.end())) /
                    static_cast<double>(first_mixture(spec_).chosen);
  const double scale = balancing_coefficient_ * static_cast<double>(loads.size()) / (rows * rows);
  std::vector<float> costs(loads.size());
  std::ranges::transform(loads, costs.begin(), [&](int64_t load) {
    return static_cast<float>(scale * static_cast<double>(load));
  });
  return costs;
}

}  // namespace shardlm
