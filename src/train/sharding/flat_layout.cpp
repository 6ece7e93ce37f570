#include "train/sharding/flat_layout.h"

#include <map>
#include <string>

#include "base/error.h"
#include "model/weights/arrangement.h"

namespace shardlm {
namespace {

struct Adapters {
  // By the name of the weight that each adapts.
  std::map<std::string, LoraModule> modules;
  float scale = 1;
};

class FlatBuilder {
 public:
  FlatBuilder(FlatShape& shape, std::byte* address, DType dtype)
      : shape_(shape), address_(address), dtype_(dtype) {}

  Tensor append(const Parameter& parameter) {
    std::byte* data = address_ == nullptr ? nullptr : address_ + (shape_.size() * size_of(dtype_));
    shape_.append(parameter);
    return parameter.is_vector ? Tensor::dense(data, dtype_, 1, parameter.rows)
                               : Tensor::dense(data, dtype_, parameter.rows, parameter.columns);
  }

 private:
  FlatShape& shape_;
  std::byte* address_;
  DType dtype_;
};

class FlatPlacer final : public WeightPlacer {
 public:
  FlatPlacer(const ModelSpec& spec, WeightFormat precision, const Adapters& adapters,
             Unit<FlatShape>& shapes, Unit<std::byte*> addresses)
      : spec_(spec),
        precision_(precision),
        adapters_(adapters),
        trained_(shapes.trained, addresses.trained, activation_dtype(precision)),
        frozen_(shapes.frozen, addresses.frozen, activation_dtype(precision)) {}

  Tensor place_vector(ParameterId parameter) override { return place(parameter); }

  Projection stack(std::span<const ProjectionRows> slices, bool gated) override {
    Projection stacked;
    Tensor first;
    int64_t rows = 0;
    for (const ProjectionRows& slice : slices) {
      const Tensor weight = place(slice.projection.weight);
      if (rows == 0) first = weight;
      adapt(spec_.parameters.at(slice.projection.weight), rows, stacked);
      rows += weight.rows;
    }
    stacked.matrices.push_back(
        {{gated ? rows / 2 : rows, first.columns, precision_, gated}, first.data});

    for (const ProjectionRows& slice : slices) {
      if (!slice.projection.bias) continue;
      const Tensor bias = place(*slice.projection.bias);
      stacked.bias = Tensor::dense(stacked.bias.empty() ? bias.data : stacked.bias.data, bias.dtype,
                                   1, stacked.bias.columns + bias.columns);
    }
    invariant(stacked.bias.empty() || stacked.bias.columns == rows,
              "stacked projections all have a bias, or none has");
    return stacked;
  }

  float offset_left(ParameterId parameter) const override {
    return spec_.parameters.at(parameter).offset;
  }

  Tensor place_rows(ParameterId parameter, std::span<const Range> /*rows*/) override {
    return place(parameter);
  }

  std::vector<Projection> stack_pairs(std::span<const ProjectionRows> slices) override {
    std::vector<Projection> pairs;
    for (size_t first = 0; first < slices.size(); first += 2) {
      pairs.push_back(stack(slices.subspan(first, 2), /*gated=*/true));
    }
    return pairs;
  }

 private:
  Tensor place(ParameterId parameter) {
    return (adapters_.modules.empty() ? trained_ : frozen_).append(spec_.parameters.at(parameter));
  }

  // The slices of a fused tensor are stacked in order, so its adapter goes with the first.
  void adapt(const Parameter& weight, int64_t first_output, Projection& projection) {
    const auto found = adapters_.modules.find(weight.name);
    if (found == adapters_.modules.end() || weight.first_row > 0) return;
    const LoraModule& module = found->second;
    projection.adapters.push_back({.a = trained_.append(module.a),
                                   .b = trained_.append(module.b),
                                   .scale = adapters_.scale,
                                   .outputs = {first_output, first_output + module.b.rows}});
  }

  const ModelSpec& spec_;
  WeightFormat precision_;
  const Adapters& adapters_;
  FlatBuilder trained_;
  FlatBuilder frozen_;
};

}  // namespace

FlatLayout::FlatLayout(const ModelSpec& spec, WeightFormat precision,
                       const std::optional<LoraSettings>& lora)
    : spec_(spec), precision_(precision), lora_(lora) {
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
  Adapters adapters;
  if (lora_) {
    adapters.scale = static_cast<float>(lora_->scale());
    for (const LoraModule& module : find_lora_modules(spec_, *lora_)) {
      adapters.modules.emplace(module.name + ".weight", module);
    }
  }
  shapes.resize(addresses.size());
  ModelViews views;
  for (size_t unit = 0; unit < addresses.size(); ++unit) {
    FlatPlacer placer(spec_, precision_, adapters, shapes[unit], addresses[unit]);
    const Arranger arranger(spec_.parameters, {}, placer);
    if (unit < spec_.layers.size()) {
      views.layers.push_back(spec_.layers[unit].arrange(arranger));
    } else {
      views.outer = arrange_outer(spec_, arranger);
    }
  }
  return views;
}

}  // namespace shardlm
