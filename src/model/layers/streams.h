// Several residual streams side by side (hyper-connections). A branch reads a gated mean of them,
// and adds its output to each with a weight of its own. Every rank has these small matrices whole,
// which saves two gathers for each branch.
#pragma once

#include "model/layers/layer.h"

namespace shardlm {

struct StreamMixWeights {
  int64_t streams = 1;
  Norm norm;
  Projection down;
  Projection up;
  std::optional<Projection> shares;

  struct Mix {
    // Of the width of one stream.
    Value input;
    // Half of what multiplies the branch's output for each stream.
    Value shares;
  };

  Mix read(Pass& pass, const Value& residual) const;
  Value add(Pass& pass, const Value& residual, const Value& output, const Mix& mix) const;
};

struct StreamMixSpec {
  int64_t streams = 1;
  // Each stream is normalized alone, with its part of the weight.
  NormSpec norm;
  ProjectionSpec down;
  ProjectionSpec up;
  // The head only reads.
  std::optional<ProjectionSpec> shares;

  static LayerTraits traits() {
    return {.name = "several residual streams", .runs_on_gpus = false};
  }
  StreamMixWeights arrange(const Arranger& arranger) const;
};

}  // namespace shardlm
