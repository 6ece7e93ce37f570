#include "train/sharding/flat_layout.h"

#include "train/sharding/flat_placer.h"

namespace shardlm {

FlatLayout::FlatLayout(const ModelSpec& spec, const TrainSettings& settings)
    : spec_(spec), precision_(settings.precision), base_format_(settings.base_format) {
  if (settings.lora) adapter_ = plan_adapter(spec, *settings.lora);
  arrange(std::vector<Unit<std::byte*>>(spec.layers.size() + 1), units_);
}

int64_t FlatLayout::trained_parameters() const {
  int64_t count = 0;
  for (const Unit<FlatShape>& unit : units_) {
    count += unit.trained.size();
  }
  return count;
}

ModelViews FlatLayout::view(std::span<const Unit<std::byte*>> addresses) const {
  std::vector<Unit<FlatShape>> shapes;
  return arrange(addresses, shapes);
}

ModelViews FlatLayout::arrange(std::span<const Unit<std::byte*>> addresses,
                               std::vector<Unit<FlatShape>>& shapes) const {
  const ParameterRoles roles(spec_, precision_, base_format_, adapter_);
  shapes.resize(addresses.size());
  ModelViews views;
  for (size_t unit = 0; unit < addresses.size(); ++unit) {
    FlatPlacer placer(roles, shapes[unit], addresses[unit]);
    const Arranger arranger(spec_.parameters, {}, placer);
    if (unit < spec_.layers.size()) {
      views.layers.push_back(spec_.layers[unit].arrange(arranger));
    } else {
      views.outer = arrange_outer(spec_, arranger);
      placer.adapt_outer(views.outer);
    }
    views.quantized.push_back(placer.finish());
  }
  return views;
}

}  // namespace shardlm
