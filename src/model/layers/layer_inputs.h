// Per-layer embeddings (PLE): each token has a small input for each layer, made once from its id
// and its embedding. A block ends by adding that input, gated by the residual.
#pragma once

#include <numbers>

#include "model/layers/layer.h"

namespace shardlm {

// Makes all the layers' inputs, side by side.
struct LayerInputsWeights {
  Projection table;
  float table_scale = 1;
  Projection projection;
  Norm norm;

  void forward(Pass& pass, const Value& embedded) const {
    pass.begin_part("layer inputs");
    const Value projected = pass.linear(embedded, projection, {});
    pass.all_gather(projected, projection.outputs);
    const Value looked_up = pass.look_up(table, table_scale);
    pass.keep_layer_inputs(embedded, pass.add_normalized(looked_up, projected, norm));
  }
};

struct LayerInputsSpec {
  ParameterId table = 0;
  float table_scale = 1;
  ProjectionSpec projection;
  // Over one layer's input.
  NormSpec norm;

  LayerInputsWeights arrange(const Arranger& arranger) const {
    return {arranger.table(table), table_scale, arranger.cut({projection}), arranger.norm(norm)};
  }
};

// Every rank has its two small matrices whole, and so needs no gather.
struct InputGateWeights {
  Activation activation = Activation::none;
  Projection gate;
  Projection output;
  Norm output_norm;

  Value forward(Pass& pass, int64_t layer, const Value& residual) const {
    pass.begin_part("layer inputs");
    const Value gates = pass.linear(residual, gate, {.activation = activation});
    const int64_t width = gates.tensor.columns;
    const Value input = pass.layer_input(residual, Range{layer, layer + 1}.scaled(width));
    // The input is a sum of two terms, which this brings back to the size of one.
    const Value gated = pass.add_product({pass.zeros(residual, width)}, {gates}, {input},
                                         1 / std::numbers::sqrt2_v<float>);
    return pass.add_normalized(residual, pass.linear(gated, output, {}), output_norm);
  }
};

struct InputGateSpec {
  Activation activation = Activation::none;
  ProjectionSpec gate;
  ProjectionSpec output;
  NormSpec output_norm;

  static LayerTraits traits() { return {.name = "per-layer embeddings", .runs_on_gpus = false}; }

  InputGateWeights arrange(const Arranger& arranger) const {
    return {activation, arranger.whole(gate), arranger.whole(output), arranger.norm(output_norm)};
  }
};

}  // namespace shardlm
