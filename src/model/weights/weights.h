// A rank's weights as the decoder sees them: views of device memory, and how each is cut.
#pragma once

#include <memory>
#include <optional>

#include "model/spec.h"

namespace shardlm {

// What comes before the first layer and after the last.
struct OuterWeights {
  Projection embedding;
  float embedding_scale = 1;
  // Whole on every rank.
  std::optional<Matrix> position_embedding;
  Norm final_norm;
  Projection head;
  std::optional<LayerInputsWeights> layer_inputs;
  std::optional<StreamMixWeights> final_mix;

  // The first block's residual.
  Value embed(Pass& pass) const;
  // What the final norm takes of the last block's.
  Value read_for_head(Pass& pass, const Value& residual) const;
};

OuterWeights arrange_outer(const ModelSpec& spec, const Arranger& arranger);

// Weights stay valid while their pointer lives, so a store may gather them on demand and free
// them after use.
class WeightStore {
 public:
  virtual ~WeightStore() = default;
  virtual std::shared_ptr<const OuterWeights> outer() = 0;
  virtual std::shared_ptr<const LayerWeights> layer(int64_t index) = 0;
};

}  // namespace shardlm
