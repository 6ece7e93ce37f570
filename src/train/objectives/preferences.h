// Direct preference optimization (DPO), with the sigmoid loss. The starting model is its reference,
// and all that it keeps of that is one number for each row.
#pragma once

#include "train/objectives/objective.h"

namespace shardlm {

// The sum of each sequence's losses, for examples that are pairs.
std::vector<Objective::SequenceLoss> sequence_losses(const MicroBatchTokens& part,
                                                     std::span<const float> losses);

// Leaves out of each rejected sequence the start that the chosen one has too, so that a prompt goes
// through the projections once.
TrainingTokens share_prompts(const TrainingTokens& pairs);

class Preferences final : public Objective {
 public:
  explicit Preferences(double beta) : beta_(beta) {}

  bool lacks_reference(std::span<const Example> batch) const override;
  void add_references(std::span<const SequenceLoss> losses) override;
  std::vector<SequenceLoss> references() const override;

  PassGoal goal(const MicroBatchTokens& part, const BatchTotals& totals) const override;
  void tally(const MicroBatchTokens& part, std::span<const float> losses,
             Tally& tally) const override;
  Scores scores(const Tally& tally, const BatchTotals& totals) const override;

 private:
  double reward_of(const SequenceLoss& sequence) const;

  double beta_;
  // By row.
  std::vector<std::optional<double>> references_;
};

}  // namespace shardlm
