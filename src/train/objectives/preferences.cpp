#include "train/objectives/preferences.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"

namespace shardlm {

std::vector<Objective::SequenceLoss> sequence_losses(const MicroBatchTokens& part,
                                                     std::span<const float> losses) {
  const std::vector<int32_t> bounds = part.tokens.target_bounds();
  invariant(bounds.size() == (2 * part.examples.size()) + 1, "each pair has two sequences");
  std::vector<Objective::SequenceLoss> sums;
  for (size_t index = 0; index + 1 < bounds.size(); ++index) {
    const Range rows = part.examples[index / 2].rows;
    sums.push_back(
        {index % 2 == 0 ? rows.begin : rows.end - 1,
         std::accumulate(losses.begin() + bounds[index], losses.begin() + bounds[index + 1], 0.0)});
  }
  return sums;
}

TrainingTokens share_prompts(const TrainingTokens& pairs) {
  const std::vector<int32_t> first_targets = pairs.target_bounds();
  const auto id_at = [&](int32_t token) { return pairs.ids.begin() + token; };
  TrainingTokens tokens{.targets = pairs.targets};
  for (size_t index = 0; index + 1 < pairs.bounds.size(); ++index) {
    int32_t first = pairs.bounds[index];
    const int32_t end = pairs.bounds[index + 1];
    if (index % 2 == 1) {
      // The tokens that predict stay its own.
      const auto own = std::mismatch(id_at(first), id_at(pairs.predicting[first_targets[index]]),
                                     id_at(pairs.bounds[index - 1]), id_at(first))
                           .first;
      first = static_cast<int32_t>(own - pairs.ids.begin());
    }
    tokens.shared.push_back(first - pairs.bounds[index]);
    for (int32_t target = first_targets[index]; target < first_targets[index + 1]; ++target) {
      tokens.predicting.push_back(pairs.predicting[target] - first + tokens.bounds.back());
    }
    tokens.ids.insert(tokens.ids.end(), id_at(first), id_at(end));
    tokens.positions.insert(tokens.positions.end(), pairs.positions.begin() + first,
                            pairs.positions.begin() + end);
    tokens.bounds.push_back(tokens.bounds.back() + end - first);
  }
  return tokens;
}

bool Preferences::lacks_reference(std::span<const Example> batch) const {
  return std::ranges::any_of(batch, [&](const Example& pair) {
    return pair.rows.end > std::ssize(references_) || !references_[pair.rows.begin];
  });
}

void Preferences::add_references(std::span<const SequenceLoss> losses) {
  for (const auto& [row, loss] : losses) {
    if (row >= std::ssize(references_)) references_.resize(row + 1);
    references_[row] = loss;
  }
}

std::vector<Objective::SequenceLoss> Preferences::references() const {
  std::vector<SequenceLoss> known;
  for (int64_t row = 0; row < std::ssize(references_); ++row) {
    if (const auto loss = references_[row]) known.push_back({row, *loss});
  }
  return known;
}

double Preferences::reward_of(const SequenceLoss& sequence) const {
  return beta_ * (references_.at(sequence.row).value() - sequence.loss);
}

PassGoal Preferences::goal(const MicroBatchTokens& part, const BatchTotals& totals) const {
  const double scale = beta_ / static_cast<double>(totals.examples);
  return {.weigh = [this, &part, scale](std::span<const float> losses) {
    const std::vector<SequenceLoss> sums = sequence_losses(part, losses);
    std::vector<float> weights;
    for (size_t chosen = 0; chosen < sums.size(); chosen += 2) {
      const double margin = reward_of(sums[chosen]) - reward_of(sums[chosen + 1]);
      // A pair that is long settled would fill the pass with subnormal numbers, which are slow.
      const auto weight = margin > 40 ? 0 : static_cast<float>(scale / (1 + std::exp(margin)));
      weights.insert(weights.end(), {weight, -weight});
    }
    return weights;
  }};
}

void Preferences::tally(const MicroBatchTokens& part, std::span<const float> losses,
                        Tally& tally) const {
  const auto add = [](ExactSum& sum, double term) { sum.add(static_cast<float>(term)); };
  const std::vector<SequenceLoss> sums = sequence_losses(part, losses);
  for (size_t index = 0; index < sums.size(); index += 2) {
    const SequenceLoss& chosen = sums[index];
    const SequenceLoss& rejected = sums[index + 1];
    const double margin = reward_of(chosen) - reward_of(rejected);
    add(tally.loss, std::log1p(std::exp(-std::abs(margin))) - std::min(margin, 0.0));
    add(tally.wins, margin > 0 ? 1 : 0);
    add(tally.chosen_reward, reward_of(chosen));
    add(tally.rejected_reward, reward_of(rejected));
    add(tally.chosen_log_prob, -chosen.loss);
    add(tally.rejected_log_prob, -rejected.loss);
  }
}

Scores Preferences::scores(const Tally& tally, const BatchTotals& totals) const {
  const auto mean = [&](const ExactSum& sum) {
    return sum.total() / static_cast<double>(totals.examples);
  };
  return {mean(tally.loss),
          PreferenceScores{mean(tally.chosen_reward), mean(tally.rejected_reward), mean(tally.wins),
                           mean(tally.chosen_log_prob), mean(tally.rejected_log_prob)}};
}

}  // namespace shardlm
