#include "model/weight_layout.h"

#include <algorithm>

#include "device/arena.h"

namespace shardlm {
namespace {

struct Slice {
  ProjectionSpec projection;
  Range rows;
};

Range kv_heads_of(const AttentionSpec& spec, Range query_heads) {
  if (query_heads.empty()) return {};
  const int64_t group_size = spec.query_heads / spec.kv_heads;
  return {query_heads.begin / group_size, divide_up(query_heads.end, group_size)};
}

class LayoutBuilder {
 public:
  LayoutBuilder(const ModelSpec& spec, WeightFormat format, const Partition& partition,
                std::byte* memory)
      : spec_(spec), format_(format), partition_(partition), arena_(memory) {}

  WeightLayout build() && {
    OuterWeights& outer = layout_.outer;
    outer.embedding = place({.weight = spec_.embedding});
    if (const auto positions = spec_.position_embedding) {
      outer.position_embedding = stack({{{.weight = *positions}, all_rows(*positions)}}).matrix;
    }
    for (const LayerSpec& layer : spec_.layers) {
      LayerWeights& weights = layout_.layers.emplace_back();
      weights.mixer_norm = place_norm(layer.mixer_norm);
      std::visit([&](const auto& mixer) { weights.mixer = place_mixer(mixer); }, layer.mixer);
      weights.mlp_norm = place_norm(layer.mlp_norm);
      std::visit([&](const auto& mlp) { weights.mlp = place_mlp(mlp); }, layer.mlp);
    }
    outer.final_norm = place_norm(spec_.final_norm);
    outer.head = spec_.head == spec_.embedding ? outer.embedding : place({.weight = spec_.head});
    layout_.bytes = arena_.used_bytes();
    return std::move(layout_);
  }

 private:
  Range all_rows(ParameterId parameter) const { return {0, spec_.parameters.at(parameter).rows}; }

  Tensor place_vector(std::optional<ParameterId> parameter) {
    if (!parameter) return {};
    const Tensor vector = arena_.take(DType::f32, 1, all_rows(*parameter).size());
    layout_.placements.push_back({*parameter, all_rows(*parameter), vector});
    return vector;
  }

  Norm place_norm(const NormSpec& norm) {
    return {norm.kind, norm.epsilon, place_vector(norm.weight), place_vector(norm.bias)};
  }

  // One matrix of the slices' rows, one below another. A slice with no bias gets zeros.
  Projection stack(const std::vector<Slice>& slices, bool gated = false) {
    int64_t rows = 0;
    bool has_bias = false;
    for (const Slice& slice : slices) {
      rows += slice.rows.size();
      has_bias = has_bias || slice.projection.bias.has_value();
    }
    const int64_t columns = spec_.parameters.at(slices.front().projection.weight).columns;
    const MatrixShape shape{gated ? rows / 2 : rows, columns, format_, gated};
    Projection stacked{.matrix = {shape, arena_.take(shape.bytes())}};
    if (has_bias) stacked.bias = arena_.take(DType::f32, 1, rows);

    int64_t row = 0;
    for (const auto& [projection, own_rows] : slices) {
      layout_.placements.push_back({projection.weight, own_rows, MatrixRows{stacked.matrix, row}});
      if (projection.bias && stacked.bias.data != nullptr) {
        layout_.placements.push_back(
            {*projection.bias, own_rows, stacked.bias.slice_columns({row, row + own_rows.size()})});
      }
      row += own_rows.size();
    }
    return stacked;
  }

  Projection place(const ProjectionSpec& projection,
                   const std::optional<ProjectionSpec>& gate = std::nullopt) {
    Split outputs = partition_.of_rows(all_rows(projection.weight).size());
    const Range rows = outputs.share(partition_.rank);
    Projection placed =
        gate ? stack({{*gate, rows}, {projection, rows}}, true) : stack({{projection, rows}});
    placed.outputs = std::move(outputs);
    return placed;
  }

  AttentionWeights place_mixer(const AttentionSpec& attention) {
    const Split heads = partition_.of_heads(attention.query_heads);
    const Range query_heads = heads.share(partition_.rank);
    const Range kv_heads = kv_heads_of(attention, query_heads);
    return {
        .spec = attention,
        .outputs = heads.scaled(attention.head_dim),
        .query_heads = query_heads,
        .kv_heads = kv_heads,
        .qkv = stack({{attention.query, query_heads.scaled(attention.head_dim)},
                      {attention.key, kv_heads.scaled(attention.head_dim)},
                      {attention.value, kv_heads.scaled(attention.head_dim)}}),
        .query_norm = place_norm(attention.query_norm),
        .key_norm = place_norm(attention.key_norm),
        .output = place(attention.output),
    };
  }

  DenseMlpWeights place_mlp(const DenseMlpSpec& mlp) {
    return {mlp.activation, place(mlp.up, mlp.gate), place(mlp.down)};
  }

  const ModelSpec& spec_;
  WeightFormat format_;
  const Partition& partition_;
  Arena arena_;
  WeightLayout layout_;
};

}  // namespace

WeightLayout lay_out_weights(const ModelSpec& spec, WeightFormat format, const Partition& partition,
                             std::byte* memory) {
  return LayoutBuilder(spec, format, partition, memory).build();
}

}  // namespace shardlm
