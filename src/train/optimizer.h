// AdamW and SGD, over whichever elements of the parameters this rank keeps.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "train/checkpoint/checkpoint.h"
#include "train/settings.h"
#include "train/sharding/sharded_parameters.h"

namespace shardlm {

// The name under which a checkpoint has the master weights.
constexpr std::string_view weights_kind = "weights";

// The optimizer's f32 values for each element, by their names in a checkpoint.
std::vector<std::string_view> state_kinds(const OptimizerSettings& settings);

class Optimizer {
 public:
  Optimizer(Device& device, Queue& queue, ShardedParameters& parameters,
            const OptimizerSettings& settings);

  // Collective. Applies the finished gradients, whose norm over all ranks is `grad_norm`.
  void step(int64_t steps_done, double learning_rate, double grad_norm);

  // This rank's share of the master weights and of the optimizer's state.
  std::vector<StateSlice> own_state() const;
  // Reads the optimizer's state alone.
  void restore(const SavedCheckpoint& checkpoint);

 private:
  // `columns` are among the unit's kept elements.
  void update(int64_t unit, Range columns, Update common, int64_t steps_done);

  Queue& queue_;
  ShardedParameters& parameters_;
  OptimizerSettings settings_;
  std::vector<std::string_view> kinds_;
  Buffer memory_;
  // For each unit: a row for each kind, over its kept elements.
  std::vector<Tensor> state_;
};

}  // namespace shardlm
