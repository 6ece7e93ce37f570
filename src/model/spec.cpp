#include "model/spec.h"

#include <algorithm>

namespace shardlm {

std::vector<LayerTraits> ModelSpec::layer_traits() const {
  std::vector<LayerTraits> traits;
  const auto add = [&](const auto& part) { traits.push_back(part.traits()); };
  for (const LayerSpec& layer : layers) {
    std::visit(add, layer.mixer);
    std::visit(add, layer.mlp);
  }
  return traits;
}

bool ModelSpec::has_experts() const {
  return std::ranges::any_of(layers, [](const LayerSpec& layer) {
    return std::holds_alternative<ExpertsSpec>(layer.mlp);
  });
}

}  // namespace shardlm
