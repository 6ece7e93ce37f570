// Qwen3-Next came before Qwen3.5's mixtures. It fuses the projections of each DeltaNet layer, and
// may leave some layers without experts.
#include <utility>

#include "model/families/builder.h"
#include "model/families/families.h"
#include "model/families/hybrid.h"

namespace shardlm {
namespace {

HybridSizes read_next_sizes(const JsonObject& config) {
  const LlamaSizes sizes = read_llama_sizes(config, {.vocabulary = 151936,
                                                     .hidden = 2048,
                                                     .mlp_width = 5632,
                                                     .layers = 48,
                                                     .query_heads = 16,
                                                     .kv_heads = 2,
                                                     .head_dim = 256,
                                                     .max_positions = 32768});
  ExpertSizes experts =
      read_expert_sizes(config, {.experts = 512, .chosen = 10, .width = 512}, sizes.layers);
  experts.normalizes = config.find<bool>("norm_topk_prob").value_or(true);
  experts.shared_width =
      config.find("shared_expert_intermediate_size", mlp_width_limits).value_or(512);
  return {sizes, experts, read_expert_layers(config, experts, sizes.layers),
          /*is_fused_by_key_head=*/true};
}

}  // namespace

ModelSpec read_qwen3_next(const JsonObject& config) {
  return build_hybrid(config, read_next_sizes(config));
}

ModelSpec add_qwen3_next_head(const JsonObject& config, ModelSpec spec) {
  return add_hybrid_head(config, read_next_sizes(config), std::move(spec));
}

}  // namespace shardlm
