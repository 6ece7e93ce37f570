#include "model/weights/arrangement.h"

#include <array>
#include <utility>
#include <vector>

namespace shardlm {
namespace {

// The groups that these heads belong to.
Range groups_of(Range heads, int64_t group_size) {
  if (heads.empty()) return {};
  return {heads.begin / group_size, divide_up(heads.end, group_size)};
}

Range shifted(Range range, int64_t offset) {
  return {range.begin + offset, range.end + offset};
}

class Arranger {
 public:
  Arranger(const ModelSpec& spec, const Partition& partition, WeightPlacer& placer)
      : spec_(spec), partition_(partition), placer_(placer) {}

  OuterWeights outer() {
    OuterWeights outer;
    outer.embedding = place_table(spec_.embedding);
    outer.embedding_scale = spec_.embedding_scale;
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
    weights.mixer_output_norm = place_norm(layer.mixer_output_norm);
    weights.mlp_norm = place_norm(layer.mlp_norm);
    std::visit([&](const auto& mlp) { weights.mlp = place_mlp(mlp); }, layer.mlp);
    weights.mlp_output_norm = place_norm(layer.mlp_output_norm);
    return weights;
  }

 private:
  int64_t rows_of(ParameterId parameter) const { return spec_.parameters.at(parameter).rows; }

  Tensor place_vector(std::optional<ParameterId> parameter) {
    return parameter ? placer_.place_vector(*parameter) : Tensor{};
  }

  Norm place_norm(const NormSpec& norm) {
    return {norm.kind, norm.epsilon, place_vector(norm.weight), place_vector(norm.bias),
            norm.weight ? placer_.offset_left(*norm.weight) : 0};
  }

  Projection stack(const std::vector<ProjectionRows>& slices, bool gated = false) {
    Projection stacked = placer_.stack(slices, gated);
    stacked.term = placer_.place_term(slices);
    return stacked;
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

  static std::vector<ProjectionRows> slices_of(const AttentionSpec& attention, Range query_heads,
                                               Range kv_heads) {
    const int64_t width = attention.head_dim;
    std::vector<ProjectionRows> slices;
    const auto add_half_of_each_head = [&](int64_t half) {
      for (int64_t head = query_heads.begin; head < query_heads.end; ++head) {
        slices.push_back({attention.query, shifted({0, width}, ((2 * head) + half) * width)});
      }
    };
    if (attention.gated && !query_heads.empty()) {
      add_half_of_each_head(0);
    } else {
      slices.push_back({attention.query, query_heads.scaled(width)});
    }
    slices.push_back({attention.key, kv_heads.scaled(width)});
    slices.push_back({attention.value, kv_heads.scaled(width)});
    if (attention.gated) add_half_of_each_head(1);
    return slices;
  }

  AttentionWeights place_mixer(const AttentionSpec& attention) {
    const Split heads = partition_.of_heads(attention.query_heads);
    const Range query_heads = heads.share(partition_.rank);
    const Range kv_heads = groups_of(query_heads, attention.query_heads / attention.kv_heads);
    return {
        .spec = attention,
        .outputs = heads.scaled(attention.head_dim),
        .query_heads = query_heads,
        .kv_heads = kv_heads,
        .qkv = stack(slices_of(attention, query_heads, kv_heads)),
        .query_norm = place_norm(attention.query_norm),
        .key_norm = place_norm(attention.key_norm),
        .output = place(attention.output),
    };
  }

  DeltaNetWeights place_mixer(const DeltaNetSpec& net) {
    const Split heads = partition_.of_heads(net.value_heads);
    const Range value_heads = heads.share(partition_.rank);
    const Range key_heads = groups_of(value_heads, net.value_heads / net.key_heads);
    const Range keys = key_heads.scaled(net.key_dim);
    const Range values = value_heads.scaled(net.value_dim);
    const int64_t key_width = net.key_heads * net.key_dim;
    const std::array channels{keys, shifted(keys, key_width), shifted(values, 2 * key_width)};
    return {
        .spec = net,
        .outputs = heads.scaled(net.value_dim),
        .value_heads = value_heads,
        .key_heads = key_heads,
        .inputs = stack({{net.qkv, channels[0]},
                         {net.qkv, channels[1]},
                         {net.qkv, channels[2]},
                         {net.gate, values}}),
        .controls = stack({{net.strength, value_heads}, {net.step, value_heads}}),
        .filters = placer_.place_rows(net.filters, channels),
        .log_rates = placer_.place_rows(net.log_rates, std::array{value_heads}),
        .step_biases = placer_.place_rows(net.step_biases, std::array{value_heads}),
        .norm = place_norm(net.norm),
        .output = place(net.output),
    };
  }

  ExpertBank place_bank(std::span<const DenseMlpSpec> experts, int64_t first, Range choices,
                        Range outputs) {
    ExpertBank bank{.experts = {first, first + std::ssize(experts)},
                    .choices = choices,
                    .activation = experts[0].activation,
                    .hidden = partition_.of_rows(rows_of(experts[0].up.weight))};
    const Range hidden = bank.hidden.share(partition_.rank);
    std::vector<ProjectionRows> pairs;
    for (const DenseMlpSpec& expert : experts) {
      pairs.push_back({expert.gate.value(), hidden});
      pairs.push_back({expert.up, hidden});
    }
    bank.up = placer_.stack_pairs(pairs);
    for (int64_t index = 0; index < std::ssize(experts); ++index) {
      LowRankTerm up = placer_.place_term(std::span(pairs).subspan(2 * index, 2));
      Projection down = stack({{experts[index].down, outputs}});
      bank.down.push_back(down.matrix);
      if (up.empty() && down.term.empty()) continue;
      bank.adapted.push_back({first + index, std::move(up), std::move(down.term)});
    }
    return bank;
  }

  ExpertsWeights place_mlp(const ExpertsSpec& mixture) {
    const int64_t routed = std::ssize(mixture.routed);
    std::vector<ProjectionRows> scores{{mixture.router, {0, routed}}};
    std::vector<DenseMlpSpec> experts = mixture.routed;
    if (mixture.shared) {
      scores.push_back({mixture.shared->score, {0, 1}});
      experts.push_back(mixture.shared->mlp);
    }
    ExpertsWeights weights{.router = stack(scores),
                           .shared = std::ssize(experts) - routed,
                           .chosen = mixture.chosen,
                           .normalizes = mixture.normalizes,
                           .outputs = partition_.of_rows(spec_.hidden)};
    const Range outputs = weights.outputs.share(partition_.rank);
    const int64_t choices = mixture.chosen + weights.shared;
    if (rows_of(experts.front().up.weight) == rows_of(experts.back().up.weight)) {
      weights.banks = {place_bank(experts, 0, {0, choices}, outputs)};
    } else {
      weights.banks = {
          place_bank(mixture.routed, 0, {0, mixture.chosen}, outputs),
          place_bank(std::span(experts).last(1), routed, {mixture.chosen, choices}, outputs)};
    }
    return weights;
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
