// Mixtral: Mistral with a mixture of experts in every layer.
#include <fmt/format.h>

#include "model/families/builder.h"
#include "model/families/experts.h"
#include "model/families/families.h"
#include "model/families/unsupported.h"

namespace shardlm {
namespace {

// Checkpoints keep the names that Mixtral was published with. In memory, transformers has Qwen's.
void give_published_names(ModelSpec& spec, const ExpertsSpec& mixture, const std::string& module) {
  spec.parameters.at(mixture.router.weight).published_name = module + ".gate.weight";
  for (size_t index = 0; index < mixture.routed.size(); ++index) {
    const auto rename = [&](ProjectionSpec part, std::string_view name) {
      spec.parameters.at(part.weight).name =
          fmt::format("{}.experts.{}.{}.weight", module, index, name);
    };
    const DenseMlpSpec& expert = mixture.routed[index];
    rename(expert.gate.value(), "w1");
    rename(expert.down, "w2");
    rename(expert.up, "w3");
  }
}

}  // namespace

ModelSpec read_mixtral(const JsonObject& config) {
  const LlamaSizes sizes = read_llama_sizes(
      config, {.vocabulary = 32000, .mlp_width = 14336, .kv_heads = 8, .max_positions = 131072});
  require_number(config, "moe_intermediate_size", static_cast<double>(sizes.mlp_width));
  require_switch(config, "norm_topk_prob", true);
  const ExpertSizes experts = read_expert_sizes(
      config, {.experts = 8, .chosen = 2, .width = sizes.mlp_width, .normalizes = true},
      sizes.layers);
  if (experts.experts == 0) config.fail("num_local_experts", "is 0, but every layer needs some");
  const Activation activation = read_activation(config, "hidden_act", Activation::silu);
  LlamaBuilder build(
      config, sizes,
      {.windows = std::vector(sizes.layers, read_sliding_window(config, 0)), .epsilon = 1e-5},
      {read_rope(config, sizes.head_dim, sizes.max_positions, {.theta = 1e6})});

  return build.finish([&](const std::string& module, int64_t index) {
    return build.block(module, index, [&] {
      ExpertsSpec mixture = add_experts(build, module + ".mlp", experts, activation);
      give_published_names(build.spec(), mixture, module + ".block_sparse_moe");
      return mixture;
    });
  });
}

}  // namespace shardlm
