// Qwen3.5 is a hybrid of DeltaNet and attention. The larger models have experts, and share one.
#include <utility>

#include "model/families/families.h"
#include "model/families/hybrid.h"
#include "model/families/unsupported.h"

namespace shardlm {
namespace {

constexpr LlamaSizes dense_defaults{.vocabulary = 248320,
                                    .mlp_width = 12288,
                                    .query_heads = 16,
                                    .kv_heads = 4,
                                    .head_dim = 256,
                                    .max_positions = 32768};

HybridSizes read_dense_sizes(const JsonObject& config) {
  const LlamaSizes sizes = read_llama_sizes(config, dense_defaults);
  return {sizes, {}, std::vector(sizes.layers, false)};
}

HybridSizes read_moe_sizes(const JsonObject& config) {
  LlamaSizes defaults = dense_defaults;
  defaults.hidden = 2048;
  defaults.layers = 40;
  defaults.kv_heads = 2;
  require_switch(config, "norm_topk_prob", true);
  return read_hybrid_moe_sizes(config, defaults, {.experts = 256, .chosen = 8, .normalizes = true});
}

}  // namespace

ModelSpec read_qwen3_5(const JsonObject& config) {
  return build_hybrid(config, read_dense_sizes(config));
}

ModelSpec read_qwen3_5_moe(const JsonObject& config) {
  return build_hybrid(config, read_moe_sizes(config));
}

ModelSpec add_qwen3_5_head(const JsonObject& config, ModelSpec spec) {
  return add_hybrid_head(config, read_dense_sizes(config), std::move(spec));
}

ModelSpec add_qwen3_5_moe_head(const JsonObject& config, ModelSpec spec) {
  return add_hybrid_head(config, read_moe_sizes(config), std::move(spec));
}

}  // namespace shardlm
