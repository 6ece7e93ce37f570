// A model as a strategy wraps it: sharded parameters that the decoder can run and train.
#pragma once

#include <memory>

#include "train/backprop.h"
#include "train/sharding/sharded_parameters.h"
#include "train/tape_plan.h"

namespace shardlm {

class ShardedModel final : private TrainableWeights {
 public:
  ShardedModel(Device& device, Queue& queue, CommStream& stream, const ModelSpec& spec,
               const FlatLayout& layout, const ShardSettings& shards, const TapePlan& plan);

  ShardedParameters& parameters() { return parameters_; }

  // Both are collective, and return the sum of this rank's losses. There may be no tokens.
  double accumulate_gradients(const TrainingTokens& tokens, float loss_scale,
                              Accumulation accumulation);
  double evaluate(const TrainingTokens& tokens);

 private:
  std::shared_ptr<const OuterWeights> outer() override;
  std::shared_ptr<const LayerWeights> layer(int64_t index) override;
  void set_backward(bool is_backward) override { is_backward_ = is_backward; }
  Gradients open_gradients(int64_t unit) override;
  void close_gradients(int64_t unit) override { parameters_.close_gradients(unit, accumulation_); }

  double run(const TrainingTokens& tokens, std::optional<float> loss_scale);
  int64_t layers() const { return std::ssize(spec_.layers); }

  Queue& queue_;
  const ModelSpec& spec_;
  TapePlan plan_;
  ShardedParameters parameters_;
  std::shared_ptr<const ModelViews> views_;
  Buffer tape_memory_;
  Accumulation accumulation_;
  bool is_backward_ = false;
};

}  // namespace shardlm
