// Takes the batches of one corpus through the model, and scores them by its objective.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "train/data/corpus.h"
#include "train/objectives/objective.h"

namespace shardlm {

// This rank's part of a batch.
struct BatchTokens {
  std::vector<Example> examples;
  BatchTotals totals;
  std::vector<MicroBatchTokens> parts;
};

// All but read() are collective.
class BatchRunner {
 public:
  BatchRunner(Strategy& strategy, ShardedModel& model, const ModelSpec& spec, const Corpus& data,
              const TrainSettings& settings);

  Objective& objective() { return *objective_; }

  // Throws InputError if the files have changed.
  BatchTokens read(std::vector<Example> batch) const;

  // Gives the objective the starting model's losses, if it needs them.
  void find_references(const BatchTokens& batch);

  // Leaves the gradients finished, and fills in the losses and the gradient's norm.
  void find_gradients(const BatchTokens& batch, StepReport& report);

  // Adds to this rank's tally. It gives up, and returns false, once the collective `goes_on` does.
  bool evaluate(const BatchTokens& batch, Tally& own, const std::function<bool()>& goes_on);
  // Of all ranks' tallies.
  Scores scores(const Tally& own, const BatchTotals& totals);

 private:
  void score_start(const MicroBatchTokens& part);
  // RouteGradient's, for a batch in which this rank's tokens made those choices.
  std::vector<float> expert_costs(std::span<const int64_t> own_loads);

  Strategy& strategy_;
  ShardedModel& model_;
  const ModelSpec& spec_;
  const Corpus& data_;
  double balancing_coefficient_;
  std::unique_ptr<Objective> objective_;
};

}  // namespace shardlm
