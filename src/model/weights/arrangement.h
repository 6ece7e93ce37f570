// How a layer gets its weights. The layer says which rows a rank holds and which are read together,
// and a WeightPlacer decides where they live.
#pragma once

#include <span>
#include <vector>

#include "model/parameter.h"
#include "model/partition.h"
#include "model/weights/projection.h"

namespace shardlm {

struct ProjectionRows {
  ProjectionSpec projection;
  Range rows;
};

class WeightPlacer {
 public:
  virtual ~WeightPlacer() = default;

  virtual bool is_for_training() const { return false; }

  virtual Tensor place_vector(ParameterId parameter) = 0;
  // What is still to be added to the values of a placed vector: its Parameter::offset, or nothing.
  virtual float offset_left(ParameterId parameter) const = 0;
  // Of a small parameter. Inference has these rows as the columns of a tensor, and training has the
  // parameter as it is.
  virtual Tensor place_rows(ParameterId parameter, std::span<const Range> rows) = 0;

  // The slices' rows, one below another.
  virtual Projection stack(std::span<const ProjectionRows> slices, bool gated) = 0;
  // Gated matrices that all take one input, each of two slices. If any two differ in format,
  // each slice has a matrix of its own.
  virtual std::vector<Projection> stack_pairs(std::span<const ProjectionRows> slices) = 0;
};

class Arranger {
 public:
  Arranger(std::span<const Parameter> parameters, Partition partition, WeightPlacer& placer)
      : parameters_(parameters), partition_(std::move(partition)), placer_(placer) {}

  const Partition& partition() const { return partition_; }
  WeightPlacer& placer() const { return placer_; }
  int64_t rows_of(ParameterId parameter) const { return parameters_[parameter].rows; }
  int64_t columns_of(ParameterId parameter) const { return parameters_[parameter].columns; }
  Range own(const Split& items) const { return items.share(partition_.rank); }

  Tensor vector(std::optional<ParameterId> parameter) const {
    return parameter ? placer_.place_vector(*parameter) : Tensor{};
  }
  Norm norm(const NormSpec& spec) const;
  // For outputs that stay on this rank.
  Projection stack(const std::vector<ProjectionRows>& slices) const {
    return placer_.stack(slices, /*gated=*/false);
  }
  Projection whole(const ProjectionSpec& projection) const {
    return stack({{projection, {0, rows_of(projection.weight)}}});
  }
  // This rank's rows of a matrix that has one for each token.
  Projection table(ParameterId weight) const {
    return cut({{.weight = weight}}, partition_.of_vocabulary(rows_of(weight)));
  }
  // This rank's share of the rows of one projection, or of a gate and its values.
  Projection cut(const std::vector<ProjectionSpec>& parts) const {
    return cut(parts, partition_.of_rows(rows_of(parts.front().weight)));
  }
  Projection cut(const std::vector<ProjectionSpec>& parts, Split outputs) const;

 private:
  std::span<const Parameter> parameters_;
  Partition partition_;
  WeightPlacer& placer_;
};

}  // namespace shardlm
