#include "model/families/experts.h"

#include <fmt/format.h>
#include <algorithm>

#include "model/families/builder.h"

namespace shardlm {
namespace {

constexpr Limits<int64_t> expert_limits{0, 4096};
// Each has three entries in the table of parameters.
constexpr int64_t most_experts_in_model = int64_t{1} << 17;

ProjectionSpec add_scores(ModelSpec& spec, const std::string& module, int64_t experts) {
  const ParameterId weight = add_matrix(spec, module, experts, spec.hidden);
  spec.parameters.at(weight).stays_unquantized = true;
  return {.weight = weight};
}

}  // namespace

ExpertSizes read_expert_sizes(const JsonObject& config, const ExpertSizes& defaults,
                              int64_t layers) {
  const std::string_view key =
      config.has("num_local_experts") ? "num_local_experts" : "num_experts";
  ExpertSizes sizes = defaults;
  sizes.experts = config.find(key, expert_limits).value_or(defaults.experts);
  if (sizes.experts == 0) return sizes;
  if (sizes.experts * layers > most_experts_in_model) {
    config.refuse(
        key, fmt::format("{} layers may have {} experts in all", layers, most_experts_in_model));
  }
  sizes.chosen =
      config.find<int64_t>("num_experts_per_tok", {1, sizes.experts}).value_or(defaults.chosen);
  if (sizes.chosen > sizes.experts) {
    config.refuse(key, fmt::format("each token chooses {} experts", sizes.chosen));
  }
  sizes.width = config.find("moe_intermediate_size", mlp_width_limits).value_or(defaults.width);
  return sizes;
}

std::vector<bool> read_expert_layers(const JsonObject& config, const ExpertSizes& sizes,
                                     int64_t layers) {
  const int64_t step = config.find("decoder_sparse_step", layer_limits).value_or(1);
  const auto dense = config.find<std::vector<int64_t>>("mlp_only_layers");
  std::vector<bool> has_experts(layers);
  for (int64_t layer = 0; layer < layers; ++layer) {
    has_experts[layer] = sizes.experts > 0 && (layer + 1) % step == 0 &&
                         !(dense && std::ranges::count(*dense, layer) > 0);
  }
  return has_experts;
}

ExpertsSpec add_experts(LlamaBuilder& build, const std::string& module, const ExpertSizes& sizes,
                        Activation activation) {
  ModelSpec& spec = build.spec();
  ExpertsSpec mixture{.router = add_scores(spec, module + std::string(sizes.router), sizes.experts),
                      .chosen = sizes.chosen,
                      .normalizes = sizes.normalizes};
  for (int64_t index = 0; index < sizes.experts; ++index) {
    const DenseMlpSpec expert =
        build.mlp(fmt::format("{}.experts.{}", module, index), sizes.width, activation);
    const auto stack = [&](ProjectionSpec part, const char* name, int64_t first_row, int64_t rows) {
      spec.parameters.at(part.weight).stacked = {.name = module + name,
                                                 .index = index,
                                                 .count = sizes.experts,
                                                 .first_row = first_row,
                                                 .rows = rows,
                                                 .is_only_form = sizes.is_only_stacked};
    };
    stack(expert.gate.value(), ".experts.gate_up_proj", 0, 2 * sizes.width);
    stack(expert.up, ".experts.gate_up_proj", sizes.width, 2 * sizes.width);
    stack(expert.down, ".experts.down_proj", 0, spec.hidden);
    mixture.routed.push_back(expert);
  }
  if (sizes.shared_width > 0) {
    mixture.shared = {add_scores(spec, module + ".shared_expert_gate", 1),
                      build.mlp(module + ".shared_expert", sizes.shared_width, activation)};
  }
  return mixture;
}

}  // namespace shardlm
