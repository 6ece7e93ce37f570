// A model as a strategy wraps it: sharded parameters that the decoder can run and train.
#pragma once

#include <memory>

#include "train/backprop.h"
#include "train/sharding/quantized_base.h"
#include "train/sharding/sharded_parameters.h"
#include "train/tape_plan.h"

namespace shardlm {

// What a pass finds the gradient of.
struct PassGoal {
  // As in TapeSettings.
  float loss_scale = 1;
  SequenceWeights weigh;
  // If set, it is asked between the two directions, by every rank, for Tape::set_expert_costs.
  std::function<std::vector<float>(std::span<const int64_t> expert_loads)> expert_costs;
};

struct PassLosses {
  std::vector<float> targets;
  std::vector<float> token_costs;
};

class ShardedModel final : private TrainableWeights {
 public:
  ShardedModel(Device& device, Queue& queue, CommStream& stream, const ModelSpec& spec,
               const FlatLayout& layout, const ShardSettings& shards, const TapePlan& plan);

  ShardedParameters& parameters() { return parameters_; }

  // Like ShardedParameters::load, for the quantized matrices.
  void load_quantized(const ParameterSource& base, const MeasuredInputs& measured,
                      const OnProgress& on_progress = {});

  // These are collective. There may be no tokens.
  PassLosses accumulate_gradients(const TrainingTokens& tokens, const PassGoal& goal,
                                  Accumulation accumulation);
  // Each target's loss.
  std::vector<float> evaluate(const TrainingTokens& tokens);
  // With the starting values, if the shards keep them, and otherwise with those that are loaded.
  std::vector<float> evaluate_start(const TrainingTokens& tokens);
  std::vector<int64_t> count_expert_loads(const TrainingTokens& tokens);

 private:
  std::shared_ptr<const OuterWeights> outer() override;
  std::shared_ptr<const LayerWeights> layer(int64_t index) override;
  void set_backward(bool is_backward) override { is_backward_ = is_backward; }
  Gradients open_gradients(int64_t unit) override;
  void close_gradients(int64_t unit) override { parameters_.close_gradients(unit, accumulation_); }

  Tape start_tape(const TrainingTokens& tokens, const PassGoal* goal = nullptr);
  int64_t layers() const { return std::ssize(spec_.layers); }

  Queue& queue_;
  const ModelSpec& spec_;
  TapePlan plan_;
  ShardedParameters parameters_;
  std::shared_ptr<const ModelViews> views_;
  std::shared_ptr<const ModelViews> start_views_;
  Buffer tape_memory_;
  Arena arena_;
  Accumulation accumulation_;
  bool is_backward_ = false;
};

}  // namespace shardlm
