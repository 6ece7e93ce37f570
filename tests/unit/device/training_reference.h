// The kernels of training that take some arithmetic, in plain double precision, with bounds on what
// a device may lose before it rounds its results.
#pragma once

#include <vector>

#include "unit/device/reference.h"

namespace shardlm::test {

// Adds what an output held before. Default Values add nothing.
Estimates plus(Estimates estimates, const Values& previous);

// Each group of the norm's width is normalized alone.
Estimates normalized_groups(const Values& input, const NormValues& norm);

struct NormGradients {
  Estimates input;
  Estimates weight;
  Estimates bias;
};

NormGradients norm_gradients(const Values& input, const NormValues& norm,
                             const Values& output_gradient);

Estimates activated(const Values& input, Activation activation, bool gated);
Estimates activation_gradient(const Values& input, Activation activation,
                              const Values& output_gradient);

struct SelfAttentionProblem {
  DType dtype = DType::f32;
  int64_t head_dim = 0;
  float scale = 1;
  int64_t window = 0;
  std::vector<int64_t> bounds;
  Values queries;
  Values keys;
  Values values;
  Values sinks;
  // As in Sparsity.
  int64_t group_tokens = 1;
  Values groups;
};

struct Attended {
  Estimates output;
  Estimates log_sums;
};

struct AttentionGradients {
  Estimates queries;
  Estimates keys;
  Estimates values;
  // For each token.
  Estimates sinks;
};

Attended attended(const SelfAttentionProblem& problem);
// `output` is as the device stored it.
AttentionGradients attention_gradients(const SelfAttentionProblem& problem, const Values& output,
                                       const Values& output_gradient);

struct Scored {
  Estimates losses;
  Estimates gradient;
};

Scored cross_entropy(const Values& logits, const std::vector<int64_t>& targets, double scale);

}  // namespace shardlm::test
