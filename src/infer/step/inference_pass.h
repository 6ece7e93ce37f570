// The Pass of one inference step. Each rank computes its own columns of a result, whole, and the
// ranks then gather them, so no sum is ever cut.
#pragma once

#include "comm/tensor_link.h"
#include "infer/cache/kv_cache.h"
#include "infer/step/step_input.h"
#include "infer/step/workspace.h"
#include "model/pass.h"

namespace shardlm {

class InferencePass final : public Pass {
 public:
  struct Resources {
    Queue& queue;
    TensorLink& link;
    int rank;
    const ModelSpec& spec;
    const Activations& activations;
    const KvCache& cache;
    // If not, each rank is left with its own columns of them.
    bool gathers_logits;
  };

  // Queues the rope angles, which all layers share.
  InferencePass(const Resources& resources, const StepTensors& step);

  Tensor embed_tokens(const Projection& table, float scale) override;
  Tensor add_positions(const Tensor& residual, const Matrix& table) override;
  Tensor project(const Tensor& input, const Norm& norm, const Projection& projection) override;
  Tensor attend(const Tensor& qkv, const AttentionWeights& weights, int64_t layer) override;
  Tensor project_and_activate(const Tensor& input, const Norm& norm, const Projection& projection,
                              Activation activation) override;
  Tensor add_projection(const Tensor& residual, const Tensor& input, const Projection& projection,
                        const Norm& norm) override;
  Tensor recur(const Tensor& residual, const Norm& norm, const DeltaNetWeights& weights,
               int64_t layer) override;
  Tensor add_experts(const Tensor& residual, const Norm& norm,
                     const ExpertsWeights& weights) override;
  Tensor drop_idle_rows(const Tensor& residual, int64_t layer) override;
  void predict(const Tensor& residual, const Norm& norm, const Projection& head) override;

 private:
  // The start of `storage`, as a dense row for each token.
  Tensor for_tokens(const Tensor& storage, int64_t columns) const;
  Tensor rotation(int rope) const;
  Choices route(const Tensor& residual, const Norm& norm, const ExpertsWeights& weights);
  // `values` has a row for each of the bank's choices, and this rank's columns of the hidden ones.
  void run_experts_up(const Tensor& residual, const Norm& norm, const ExpertBank& bank,
                      const Choices& choices, const Tensor& values);
  void add_experts_down(const Tensor& values, const ExpertBank& bank, const Choices& choices,
                        const Tensor& output);
  // Runs `kernel` with the projection's matrix, bias and term.
  void run_projection(Linear kernel, const Projection& projection);
  void add_term(const Tensor& input, const Norm& norm, const LowRankTerm& term, const Tensor& sums);
  void activate(const Tensor& sums, Activation activation, const Tensor& output);
  // Runs `kernel`, whose output has all the columns, on this rank's share of them.
  void run_own_share(Linear kernel, const Projection& projection);
  Tensor run_and_gather(const Linear& kernel, const Projection& projection);

  Resources resources_;
  StepTensors step_;
};

}  // namespace shardlm
