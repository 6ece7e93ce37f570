// N-gram embeddings. A block starts by adding to each stream what a table has for the latest
// tokens, gated by how well that matches the stream, and a dilated convolution of the result.
#pragma once

#include "model/layers/layer.h"

namespace shardlm {

struct NgramWeights {
  int64_t streams = 1;
  NgramLookup lookup;
  Projection key;
  Projection value;
  Norm key_norm;
  Norm query_norm;
  Norm convolution_norm;
  // Every rank convolves all channels, which saves a gather.
  Tensor filters;
  HistoryShape history;

  Value forward(Pass& pass, int64_t layer, const Value& residual) const;
};

struct NgramSpec {
  int64_t streams = 1;
  NgramTable table;
  // A key for each stream, and one value for all.
  ProjectionSpec key;
  ProjectionSpec value;
  // Each stream is normalized alone, with its part of the weight.
  NormSpec key_norm;
  NormSpec query_norm;
  NormSpec convolution_norm;
  ParameterId filters = 0;

  LayerTraits traits() const {
    return {.name = "n-gram embeddings",
            .runs_on_gpus = false,
            .is_recurrent = true,
            .earlier_ids = table.reach()};
  }
  std::string describe() const;
  NgramWeights arrange(const Arranger& arranger) const;
};

}  // namespace shardlm
