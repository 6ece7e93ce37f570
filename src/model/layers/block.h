// A transformer block: a mixer, by which tokens meet, and then an MLP. Its variants list the kinds
// of layer.
#pragma once

#include <variant>

#include "model/layers/attention.h"
#include "model/layers/delta_net.h"
#include "model/layers/experts.h"
#include "model/layers/mlp.h"

namespace shardlm {

struct LayerWeights {
  Norm mixer_norm;
  std::variant<AttentionWeights, DeltaNetWeights> mixer;
  Norm mixer_output_norm;
  Norm mlp_norm;
  std::variant<DenseMlpWeights, ExpertsWeights> mlp;
  Norm mlp_output_norm;
  float output_scale = 1;

  const Split& mlp_hidden() const;
  Value forward(Pass& pass, int64_t layer, Value residual) const;
};

// x += mixer_output_norm(mixer(mixer_norm(x))), then likewise the MLP. Only a dense MLP may have an
// output norm or scale.
struct LayerSpec {
  NormSpec mixer_norm;
  std::variant<AttentionSpec, DeltaNetSpec> mixer;
  NormSpec mixer_output_norm;
  NormSpec mlp_norm;
  std::variant<DenseMlpSpec, ExpertsSpec> mlp;
  NormSpec mlp_output_norm;
  // Multiplies what the mixer and the MLP add, in place of output norms.
  float output_scale = 1;

  LayerWeights arrange(const Arranger& arranger) const;
};

}  // namespace shardlm
