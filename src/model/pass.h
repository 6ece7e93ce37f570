// The operations that the forward pass is written in. An implementation knows the step's tokens,
// owns the tensors that it returns, and decides what outlives an operation: inference keeps KV
// pages and reuses everything else, where training keeps each operation's inputs.
#pragma once

#include "model/weights/weights.h"

namespace shardlm {

// Every tensor has a row for each token, and all its columns unless stated. An operation may
// overwrite `residual` and return it.
class Pass {
 public:
  virtual ~Pass() = default;

  virtual Tensor embed_tokens(const Projection& table, float scale) = 0;
  virtual Tensor add_positions(const Tensor& residual, const Matrix& table) = 0;

  // This rank's outputs alone.
  virtual Tensor project(const Tensor& input, const Norm& norm, const Projection& projection) = 0;
  virtual Tensor attend(const Tensor& qkv, const AttentionWeights& weights, int64_t layer) = 0;
  virtual Tensor project_and_activate(const Tensor& input, const Norm& norm,
                                      const Projection& projection, Activation activation) = 0;
  // The norm, if there is one, is of the projection's output.
  virtual Tensor add_projection(const Tensor& residual, const Tensor& input,
                                const Projection& projection, const Norm& norm) = 0;

  // Each takes the residual through the norm. Training has neither.
  virtual Tensor recur(const Tensor& residual, const Norm& norm, const DeltaNetWeights& weights,
                       int64_t layer) = 0;
  virtual Tensor add_experts(const Tensor& residual, const Norm& norm,
                             const ExpertsWeights& weights) = 0;

  // Comes after a layer's mixer. Tokens do not meet again after the last one, so from there on a
  // pass may keep only the rows of those that predict.
  virtual Tensor drop_idle_rows(const Tensor& residual, int64_t /*layer*/) { return residual; }

  // Ends the pass: scores the vocabulary at the tokens that predict.
  virtual void predict(const Tensor& residual, const Norm& norm, const Projection& head) = 0;
};

}  // namespace shardlm
