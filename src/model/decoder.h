// The forward pass of every family, written once for every device and any number of ranks.
#pragma once

#include "model/weights/weights.h"

namespace shardlm {

class Decoder {
 public:
  Decoder(WeightStore& weights, Range layers) : weights_(weights), layers_(layers) {}

  Value embed(Pass& pass) const { return weights_.outer()->embed(pass); }

  Value block(Pass& pass, int64_t layer, const Value& residual) const {
    return weights_.layer(layer)->forward(pass, layer, residual);
  }

  // Those of this decoder's range.
  Value blocks(Pass& pass, Value residual) const {
    for (int64_t layer = layers_.begin; layer < layers_.end; ++layer) {
      residual = block(pass, layer, residual);
    }
    return residual;
  }

  void head(Pass& pass, const Value& residual) const {
    const auto outer = weights_.outer();
    pass.predict(outer->read_for_head(pass, residual), outer->final_norm, outer->head);
  }

  void forward(Pass& pass) const { head(pass, blocks(pass, embed(pass))); }

 private:
  WeightStore& weights_;
  Range layers_;
};

}  // namespace shardlm
