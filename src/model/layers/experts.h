// A mixture of experts (MoE): gated MLPs, chosen as the Route kernel describes.
// Every expert is cut by rows, so the ranks' loads are even whichever are chosen.
#pragma once

#include "model/layers/mlp.h"

namespace shardlm {

// Consecutive experts of one width.
struct ExpertBank {
  Activation activation = Activation::none;
  GroupedProjection up;
  GroupedProjection down;
};

struct ExpertsWeights {
  // Whole on every rank, which saves a gather: the routed experts' scores, then the shared one's.
  Projection router;
  int64_t shared = 0;
  int64_t chosen = 1;
  bool normalizes = false;
  // One, or two if the shared expert has a width of its own.
  std::vector<ExpertBank> banks;
  Norm router_norm;
  float score_scale = 1;
  Tensor expert_scales;

  // Of a routed expert.
  const Split& hidden() const { return banks.front().up.outputs; }
  // The branch has no output norm.
  Value forward(Pass& pass, const Branch& branch) const;
};

// An expert that every token uses, times the sigmoid of a score of its own.
struct SharedExpertSpec {
  ProjectionSpec score;
  DenseMlpSpec mlp;
};

struct ExpertsSpec {
  ProjectionSpec router;
  int64_t chosen = 1;
  bool normalizes = false;
  // All of one width.
  std::vector<DenseMlpSpec> routed;
  std::optional<SharedExpertSpec> shared;
  // If it has one, the router reads through it, and not through the branch's.
  NormSpec router_norm;
  float score_scale = 1;
  // As in ScaleChoices.
  std::optional<ParameterId> expert_scales;

  LayerTraits traits() const;
  std::string describe() const;
  ExpertsWeights arrange(const Arranger& arranger) const;
};

}  // namespace shardlm
