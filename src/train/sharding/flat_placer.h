// Puts one unit's parameters in its flat buffers, as a layer asks for them.
#pragma once

#include <map>
#include <memory>
#include <set>

#include "device/arena.h"
#include "train/sharding/flat_layout.h"

namespace shardlm {

// Which parameters are trained, adapted or quantized.
class ParameterRoles {
 public:
  // With no adapter, all but the fixed ones are trained. The arguments must outlive it.
  ParameterRoles(const ModelSpec& spec, WeightFormat precision,
                 std::optional<WeightFormat> base_format,
                 const std::optional<AdapterPlan>& adapter);

  const ModelSpec& spec() const { return spec_; }
  WeightFormat precision() const { return precision_; }
  WeightFormat base_format() const { return base_format_.value_or(precision_); }

  bool is_trained(ParameterId parameter) const {
    return !spec_.parameters[parameter].is_fixed && (!has_adapter_ || saved_.contains(parameter));
  }
  bool is_quantized(ParameterId matrix) const;
  // Null if it has none.
  const LoraModule* adapter_of(ParameterId weight, bool is_lookup) const;

 private:
  const ModelSpec& spec_;
  WeightFormat precision_;
  std::optional<WeightFormat> base_format_;
  bool has_adapter_;
  std::set<ParameterId> saved_;
  std::map<std::pair<ParameterId, bool>, const LoraModule*> modules_;
};

class FlatPlacer final : public WeightPlacer {
 public:
  // With null addresses, it gives shapes alone.
  FlatPlacer(const ParameterRoles& roles, Unit<FlatShape>& shapes, Unit<std::byte*> addresses);

  bool is_for_training() const override { return true; }
  Tensor place_vector(ParameterId parameter) override { return place(parameter); }
  float offset_left(ParameterId parameter) const override { return parameter_of(parameter).offset; }
  Tensor place_rows(ParameterId parameter, std::span<const Range> /*rows*/) override {
    return place(parameter);
  }
  Projection stack(std::span<const ProjectionRows> slices, bool gated) override;
  std::vector<Projection> stack_pairs(std::span<const ProjectionRows> slices) override;

  // The embedding and the head come apart only once they are arranged, as they may be one matrix.
  void adapt_outer(OuterWeights& outer);

  // Comes last, and returns where the quantized matrices are.
  WeightLayout finish();

 private:
  const Parameter& parameter_of(ParameterId id) const { return roles_.spec().parameters.at(id); }
  Tensor append(const Parameter& parameter, bool is_trained);
  Tensor place(ParameterId id) { return append(parameter_of(id), roles_.is_trained(id)); }

  // Each of these takes whole parameters.
  bool are_alike(const ProjectionRows& one, const ProjectionRows& other) const;
  void add_plain(std::span<const ProjectionRows> parts, Projection& projection);
  void add_quantized(std::span<const ProjectionRows> parts, Projection& projection);
  Tensor place_biases(std::span<const ProjectionRows> parts);
  void adapt(std::span<const ProjectionRows> parts, bool is_lookup, Projection& projection);

  const ParameterRoles& roles_;
  Unit<FlatShape>& shapes_;
  Unit<std::byte*> addresses_;
  Arena quantized_memory_;
  WeightLayout quantized_;
  std::unique_ptr<WeightPlacer> packer_;
};

}  // namespace shardlm
