// One rank's part of a model on its device: its rows of its stage's layers, their cache, and
// room for a step. Running it is collective over the ranks of the stage.
#pragma once

#include <functional>
#include <vector>

#include "comm/tensor_link.h"
#include "infer/step/inference_pass.h"
#include "model/decoder.h"
#include "model/weights/resident_weights.h"

namespace shardlm {

class ModelShard {
 public:
  struct Settings {
    Partition partition;
    StepLimits limits;
    CacheSize cache;
    int64_t context = 0;
    // Where the device can, which changes no result.
    bool rounds_gathered_inputs = true;
  };

  // The queue, the link and `spec` must outlive it.
  ModelShard(Device& device, Queue& queue, TensorLink& link, const ModelSpec& spec,
             ResidentWeights weights, const Settings& settings);

  // From tokens to logits, for a model in one stage.
  void run(const StepPlan& plan);

  // Takes `residual` through the stage's layers, on the host's side. The first stage starts from
  // the tokens instead. After the model's last layer, only the tokens that predict have a row,
  // unless the model keeps all rows.
  void run_layers(const StepPlan& plan, std::vector<float>& residual);

  // The first stage turns what the last one gave into logits.
  void run_head(const StepPlan& plan, std::vector<float>& residual);

  // From tokens and the hidden states that the last of these calls left, to logits. It runs
  // an assistant too.
  void run_prediction_head(const StepPlan& plan);

  const Tensor& logits() const { return activations_.logits; }
  const Tensor& hidden_states() const { return activations_.hidden; }
  const KvCache& cache() const { return cache_; }
  // Which columns of the logits each rank computes.
  const Split& logit_columns() const { return weights_.layout().outer.head.outputs; }
  bool gathers_logits() const { return gathers_logits_; }

 private:
  StepTensors begin_step(const StepPlan& plan);
  void run_or_replay(const StepPlan& plan, const std::function<void()>& work);
  void wipe_page(int32_t page, bool of_local_layers);
  void wipe_begun_window_pages(const StepPlan& plan);
  InferencePass pass_over(const StepTensors& step);
  Decoder decoder() { return {weights_, weights_.layout().layer_range}; }
  Tensor upload(std::vector<float>& residual, const Tensor& storage);

  const ModelSpec& spec_;
  Settings settings_;
  Queue& queue_;
  TensorLink& link_;
  ResidentWeights weights_;
  bool gathers_logits_;
  bool rounds_gathered_inputs_;
  // The host then reads each layer's choices, so no step can be replayed.
  bool adapts_experts_;
  Buffer activation_memory_;
  Activations activations_;
  Buffer kv_memory_;
  KvCache cache_;
  StepInput input_;
};

}  // namespace shardlm
