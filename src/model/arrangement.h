// The one walk from a ModelSpec to the views that the decoder takes. It decides which rows a rank
// holds and which share a matrix; a WeightPlacer decides where they live.
#pragma once

#include <span>

#include "model/partition.h"
#include "model/weights.h"

namespace shardlm {

struct ProjectionRows {
  ProjectionSpec projection;
  Range rows;
};

class WeightPlacer {
 public:
  virtual ~WeightPlacer() = default;

  virtual Tensor place_vector(ParameterId parameter) = 0;
  // One matrix of the slices' rows, one below another.
  virtual Projection stack(std::span<const ProjectionRows> slices, bool gated) = 0;
};

OuterWeights arrange_outer(const ModelSpec& spec, const Partition& partition, WeightPlacer& placer);
LayerWeights arrange_layer(const ModelSpec& spec, const LayerSpec& layer,
                           const Partition& partition, WeightPlacer& placer);

}  // namespace shardlm
