#include "model/spec.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <set>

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

std::string ModelSpec::layers_without(bool LayerTraits::* trait) const {
  std::set<std::string_view> names;
  for (const LayerTraits& traits : layer_traits()) {
    if (!(traits.*trait)) names.insert(traits.name);
  }
  if (names.size() < 2) return fmt::to_string(fmt::join(names, ""));
  return fmt::format("{} and {}", fmt::join(names.begin(), std::prev(names.end()), ", "),
                     *names.rbegin());
}

bool ModelSpec::has_experts() const {
  return std::ranges::any_of(layers, [](const LayerSpec& layer) {
    return std::holds_alternative<ExpertsSpec>(layer.mlp);
  });
}

void ModelSpec::stretch_context(std::optional<int64_t> tokens) {
  if (!long_rope || tokens <= context) return;
  ropes.front() = long_rope->rope;
  context = long_rope->context;
  long_rope.reset();
}

}  // namespace shardlm
