// A model's parameters as flat buffers: one unit for each layer, then one for the rest.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "model/weights/weight_layout.h"
#include "train/settings.h"

namespace shardlm {

// Dense rows, from `offset` on.
struct FlatEntry {
  Parameter parameter;
  int64_t offset = 0;

  Range elements() const { return {offset, offset + (parameter.rows * parameter.columns)}; }
};

// Parameters end to end, with no padding.
struct FlatShape {
  std::vector<FlatEntry> entries;

  int64_t size() const { return entries.empty() ? 0 : entries.back().elements().end; }
  void append(const Parameter& parameter) { entries.push_back({parameter, size()}); }
};

// Any part may be empty. With LoRA the adapter is trained, and the model itself is frozen.
template <class Part>
struct Unit {
  Part trained;
  Part frozen;
  // Frozen matrices as inference packs them, counted in words of i32.
  Part quantized;
};

struct ModelViews {
  std::vector<LayerWeights> layers;
  OuterWeights outer;
  // For each unit, the placements in its quantized part.
  std::vector<WeightLayout> quantized;
};

class FlatLayout {
 public:
  FlatLayout(const ModelSpec& spec, const TrainSettings& settings);

  const std::vector<Unit<FlatShape>>& units() const { return units_; }
  int64_t trained_parameters() const;

  // The weights as the decoder takes them, if each unit's buffers start at these addresses.
  ModelViews view(std::span<const Unit<std::byte*>> addresses) const;

 private:
  ModelViews arrange(std::span<const Unit<std::byte*>> addresses,
                     std::vector<Unit<FlatShape>>& shapes) const;

  const ModelSpec& spec_;
  WeightFormat precision_;
  std::optional<WeightFormat> base_format_;
  std::optional<AdapterPlan> adapter_;
  std::vector<Unit<FlatShape>> units_;
};

}  // namespace shardlm
