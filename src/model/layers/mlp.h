// down(activation(up(x))), or with a gate down(activation(gate(x)) * up(x)), cut by rows.
#pragma once

#include "model/layers/layer.h"

namespace shardlm {

struct DenseMlpWeights {
  Activation activation = Activation::none;
  Projection up;
  Projection down;

  // The hidden values that each rank computes.
  const Split& hidden() const { return up.outputs; }

  Value forward(Pass& pass, const Branch& branch) const {
    pass.begin_part("MLP");
    const Value values = pass.linear(branch.input, up, {branch.input_norm, activation});
    return branch.add_output(pass, values, up.outputs, down);
  }
};

struct DenseMlpSpec {
  Activation activation = Activation::none;
  std::optional<ProjectionSpec> gate;
  ProjectionSpec up;
  ProjectionSpec down;

  static LayerTraits traits() { return {}; }
  std::string describe() const { return std::string(checksum_name(activation)); }

  DenseMlpWeights arrange(const Arranger& arranger) const {
    return {activation, gate ? arranger.cut({*gate, up}) : arranger.cut({up}),
            arranger.cut({down})};
  }
};

}  // namespace shardlm
