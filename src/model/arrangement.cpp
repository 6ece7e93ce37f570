#include "model/arrangement.h"

#include <vector>

namespace shardlm {
namespace {

Range kv_heads_of(const AttentionSpec& spec, Range query_heads) {
  if (query_heads.empty()) return {};
  const int64_t group_size = spec.query_heads / spec.kv_heads;
  return {query_heads.begin / group_size, divide_up(query_heads.end, group_size)};
}

class Arranger {
 public:
  Arranger(const ModelSpec& spec, const Partition& partition, WeightPlacer& placer)
      : spec_(spec), partition_(partition), placer_(placer) {}

  OuterWeights outer() {
    OuterWeights outer;
    outer.embedding = place_table(spec_.embedding);
    if (const auto positions = spec_.position_embedding) {
      outer.position_embedding = stack({{{.weight = *positions}, {0, rows_of(*positions)}}}).matrix;
    }
    outer.final_norm = place_norm(spec_.final_norm);
    outer.head = spec_.head == spec_.embedding ? outer.embedding : place_table(spec_.head);
    return outer;
  }

  LayerWeights layer(const LayerSpec& layer) {
    LayerWeights weights;
    weights.mixer_norm = place_norm(layer.mixer_norm);
    std::visit([&](const auto& mixer) { weights.mixer = place_mixer(mixer); }, layer.mixer);
    weights.mlp_norm = place_norm(layer.mlp_norm);
    std::visit([&](const auto& mlp) { weights.mlp = place_mlp(mlp); }, layer.mlp);
    return weights;
  }

 private:
  int64_t rows_of(ParameterId parameter) const { return spec_.parameters.at(parameter).rows; }

  Tensor place_vector(std::optional<ParameterId> parameter) {
    return parameter ? placer_.place_vector(*parameter) : Tensor{};
  }

  Norm place_norm(const NormSpec& norm) {
    return {norm.kind, norm.epsilon, place_vector(norm.weight), place_vector(norm.bias)};
  }

  Projection stack(const std::vector<ProjectionRows>& slices, bool gated = false) {
    return placer_.stack(slices, gated);
  }

  Projection place(const ProjectionSpec& projection,
                   const std::optional<ProjectionSpec>& gate = std::nullopt) {
    return place(projection, gate, partition_.of_rows(rows_of(projection.weight)));
  }

  Projection place_table(ParameterId table) {
    return place({.weight = table}, std::nullopt, partition_.of_vocabulary(rows_of(table)));
  }

  Projection place(const ProjectionSpec& projection, const std::optional<ProjectionSpec>& gate,
                   Split outputs) {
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
  const Partition& partition_;
  WeightPlacer& placer_;
};

}  // namespace

OuterWeights arrange_outer(const ModelSpec& spec, const Partition& partition,
                           WeightPlacer& placer) {
  return Arranger(spec, partition, placer).outer();
}

LayerWeights arrange_layer(const ModelSpec& spec, const LayerSpec& layer,
                           const Partition& partition, WeightPlacer& placer) {
  return Arranger(spec, partition, placer).layer(layer);
}

}  // namespace shardlm
