// The one walk from a ModelSpec to the views that the decoder takes. It decides which rows a rank
// holds and which share a matrix; a WeightPlacer decides where they live.
#pragma once

#include <span>
#include <vector>

#include "model/partition.h"
#include "model/weights/weights.h"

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

  // What is still to be added to the values of a placed vector: its Parameter::offset, or nothing.
  virtual float offset_left(ParameterId parameter) const = 0;

  // Only for inference: some rows of a parameter as the columns of a tensor, and gated matrices
  // that all take one input, each of two slices.
  virtual Tensor place_rows(ParameterId parameter, std::span<const Range> rows) = 0;
  virtual std::vector<Matrix> stack_pairs(std::span<const ProjectionRows> slices) = 0;
  // For the matrix of these slices, from those that have a Parameter::adapter_rank.
  virtual LowRankTerm place_term(std::span<const ProjectionRows> /*slices*/) { return {}; }
};

OuterWeights arrange_outer(const ModelSpec& spec, const Partition& partition, WeightPlacer& placer);
LayerWeights arrange_layer(const ModelSpec& spec, const LayerSpec& layer,
                           const Partition& partition, WeightPlacer& placer);

}  // namespace shardlm
