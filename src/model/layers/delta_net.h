// Gated DeltaNet, as the DeltaRule kernel describes it, cut by value heads. It keeps a state of one
// size for any length of sequence.
#pragma once

#include "model/layers/layer.h"

namespace shardlm {

struct DeltaNetWeights;

struct DeltaNetSpec {
  int64_t key_heads = 0;
  // A multiple of the key heads.
  int64_t value_heads = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  Activation activation = Activation::none;
  Activation gate_activation = Activation::silu;
  // The rows of both are the channels: all queries, all keys, all values.
  ProjectionSpec qkv;
  ParameterId filters = 0;
  ProjectionSpec gate;
  ProjectionSpec strength;
  ProjectionSpec step;
  ParameterId step_biases = 0;
  ParameterId log_rates = 0;
  NormSpec norm;
  ProjectionSpec output;
  // `gate` is `qkv` again, and `step` is `strength`. Each key head's rows are together there: its
  // query, key, values and gates in the one, and its strengths and steps in the other.
  bool is_fused_by_key_head = false;

  static LayerTraits traits() { return {.is_recurrent = true}; }
  std::string describe() const;
  DeltaNetWeights arrange(const Arranger& arranger) const;
};

struct DeltaNetWeights {
  DeltaNetSpec spec;
  // The columns of the heads' output that each rank computes.
  Split outputs;
  Range value_heads;
  // Those that the value heads use. Another rank may hold some of them too.
  Range key_heads;
  // As in DeltaRule, for this rank's heads.
  Projection inputs;
  Projection controls;
  int64_t taps = 1;
  Tensor filters;
  Tensor log_rates;
  Tensor step_biases;
  Norm norm;
  Projection output;

  MixerState state() const {
    return {
        .recurrent = {key_heads.size(), value_heads.size(), spec.key_dim, spec.value_dim, taps}};
  }
  Value forward(Pass& pass, const Branch& branch) const;
};

}  // namespace shardlm
