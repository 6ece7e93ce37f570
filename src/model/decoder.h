// The forward pass of every family, written once for every device and any number of ranks.
#pragma once

#include "model/pass.h"

namespace shardlm {

class Decoder {
 public:
  Decoder(WeightStore& weights, Range layers) : weights_(weights), layers_(layers) {}

  Tensor embed(Pass& pass) const;
  Tensor block(Pass& pass, int64_t layer, Tensor residual) const;
  void head(Pass& pass, const Tensor& residual) const;

  // Those of this decoder's range.
  Tensor blocks(Pass& pass, Tensor residual) const;
  // The embedding, those blocks, and the head.
  void forward(Pass& pass) const;

 private:
  WeightStore& weights_;
  Range layers_;
};

}  // namespace shardlm
