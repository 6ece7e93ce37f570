// A transformer block: a mixer, by which tokens meet, and then an MLP. Its variants list the kinds
// of layer.
#pragma once

#include <variant>

#include "model/layers/attention.h"
#include "model/layers/delta_net.h"
#include "model/layers/layer_inputs.h"
#include "model/layers/mlp_and_experts.h"
#include "model/layers/ngrams.h"
#include "model/layers/streams.h"

namespace shardlm {

struct LayerWeights {
  Norm mixer_norm;
  std::variant<AttentionWeights, DeltaNetWeights> mixer;
  Norm mixer_output_norm;
  Norm mlp_norm;
  std::variant<DenseMlpWeights, ExpertsWeights, MlpAndExpertsWeights> mlp;
  Norm mlp_output_norm;
  float output_scale = 1;
  std::optional<StreamMixWeights> mixer_streams;
  std::optional<StreamMixWeights> mlp_streams;
  std::optional<InputGateWeights> input_gate;
  Tensor residual_scale;
  std::optional<NgramWeights> ngrams;

  const Split& mlp_hidden() const;
  // Null if it has none.
  const ExpertsWeights* experts() const;
  Value forward(Pass& pass, int64_t layer, Value residual) const;
};

// x += mixer_output_norm(mixer(mixer_norm(x))), then likewise the MLP. Experts by themselves have
// no output norm or scale.
struct LayerSpec {
  NormSpec mixer_norm;
  std::variant<AttentionSpec, DeltaNetSpec> mixer;
  NormSpec mixer_output_norm;
  NormSpec mlp_norm;
  std::variant<DenseMlpSpec, ExpertsSpec, MlpAndExpertsSpec> mlp;
  NormSpec mlp_output_norm;
  // Multiplies what the mixer and the MLP add, in place of output norms.
  float output_scale = 1;
  // With several streams: how each of the two reads them and adds to them.
  std::optional<StreamMixSpec> mixer_streams;
  std::optional<StreamMixSpec> mlp_streams;
  // These two come after the MLP. The scale is a fixed number, which multiplies the whole residual.
  std::optional<InputGateSpec> input_gate;
  std::optional<ParameterId> residual_scale;
  // It comes before the mixer.
  std::optional<NgramSpec> ngrams;

  // Of each of its parts.
  std::vector<LayerTraits> traits() const;
  // Null if it has none.
  const ExpertsSpec* experts() const;
  LayerWeights arrange(const Arranger& arranger) const;
};

}  // namespace shardlm
