#include "model/weights/arrangement.h"

namespace shardlm {

Norm Arranger::norm(const NormSpec& spec) const {
  return {spec.kind,
          spec.epsilon,
          vector(spec.weight),
          vector(spec.bias),
          spec.weight ? placer_.offset_left(*spec.weight) : 0,
          spec.plain_width};
}

Projection Arranger::cut(const std::vector<ProjectionSpec>& parts, Split outputs) const {
  std::vector<ProjectionRows> slices;
  slices.reserve(parts.size());
  for (const ProjectionSpec& part : parts) {
    slices.push_back({part, own(outputs)});
  }
  Projection placed = placer_.stack(slices, /*gated=*/parts.size() == 2);
  placed.outputs = std::move(outputs);
  return placed;
}

}  // namespace shardlm
