// What a run makes smaller, as a function of its targets' losses.
#pragma once

#include <span>
#include <vector>

#include "base/exact_sum.h"
#include "train/data/batches.h"
#include "train/sharding/sharded_model.h"
#include "train/step_report.h"

namespace shardlm {

struct MicroBatchTokens {
  MicroBatch examples;
  TrainingTokens tokens;
};

// Over all ranks.
struct BatchTotals {
  int64_t examples = 0;
  int64_t tokens = 0;
  int64_t targets = 0;

  void add(std::span<const Example> batch) {
    for (const Example& example : batch) {
      ++examples;
      tokens += example.tokens;
      targets += example.targets;
    }
  }
};

// Sums over some examples, which are the same however those are dealt.
struct Tally {
  ExactSum loss;
  ExactSum balancing_loss;
  // Only of pairs.
  ExactSum wins, chosen_reward, rejected_reward, chosen_log_prob, rejected_log_prob;

  Tally& operator+=(const Tally& other) {
    for (const auto sum :
         {&Tally::loss, &Tally::balancing_loss, &Tally::wins, &Tally::chosen_reward,
          &Tally::rejected_reward, &Tally::chosen_log_prob, &Tally::rejected_log_prob}) {
      this->*sum += other.*sum;
    }
    return *this;
  }
};

struct Scores {
  double loss = 0;
  std::optional<PreferenceScores> preferences;
};

// Each is for the examples of one corpus.
class Objective {
 public:
  virtual ~Objective() = default;

  // Whether a batch must go through the starting model first, and what that gave.
  virtual bool lacks_reference(std::span<const Example> /*batch*/) const { return false; }
  struct SequenceLoss {
    int64_t row = 0;
    double loss = 0;
  };
  virtual void add_references(std::span<const SequenceLoss> /*losses*/) {}
  // Those that are known.
  virtual std::vector<SequenceLoss> references() const { return {}; }

  // It may point to `part`.
  virtual PassGoal goal(const MicroBatchTokens& part, const BatchTotals& totals) const = 0;
  virtual void tally(const MicroBatchTokens& part, std::span<const float> losses,
                     Tally& tally) const = 0;
  virtual Scores scores(const Tally& tally, const BatchTotals& totals) const = 0;
};

// The mean of the losses: every target weighs the same, whichever rank or micro-batch has it.
class NextToken final : public Objective {
 public:
  PassGoal goal(const MicroBatchTokens& /*part*/, const BatchTotals& totals) const override {
    return {.loss_scale = static_cast<float>(scale_of(totals))};
  }

  void tally(const MicroBatchTokens& /*part*/, std::span<const float> losses,
             Tally& tally) const override {
    for (const float loss : losses) {
      tally.loss.add(loss);
    }
  }

  Scores scores(const Tally& tally, const BatchTotals& totals) const override {
    return {.loss = tally.loss.total() * scale_of(totals)};
  }

 private:
  static double scale_of(const BatchTotals& totals) {
    return 1 / static_cast<double>(std::max<int64_t>(totals.targets, 1));
  }
};

}  // namespace shardlm
