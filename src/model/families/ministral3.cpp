// Ministral 3: Mistral with YaRN, and queries that grow past the original context.
#include "model/families/builder.h"
#include "model/families/families.h"
#include "model/families/llama_like.h"

namespace shardlm {
namespace {

constexpr std::string_view ministral3_default_rope = R"({"rope_parameters": {
    "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384,
    "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}})";

}  // namespace

ModelSpec read_ministral3(const JsonObject& config) {
  const LlamaSizes sizes = read_llama_sizes(config, {.vocabulary = 131072,
                                                     .mlp_width = 14336,
                                                     .layers = 34,
                                                     .kv_heads = 8,
                                                     .head_dim = 128,
                                                     .max_positions = 262144});
  const std::string_view key = config.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters";
  const JsonObject holder =
      config.has(key) ? config : JsonObject::parse(ministral3_default_rope, "the default rope");
  const auto rope = holder.get<JsonObject>(key);
  constexpr std::string_view period_key = "original_max_position_embeddings";
  const QueryGrowth growth{
      .rate = static_cast<float>(rope.get<double>("llama_4_scaling_beta", {0, 1e3})),
      .period = (holder.has(period_key) ? holder : rope).get(period_key, position_limits)};
  LlamaBuilder build(config, sizes,
                     {.windows = std::vector(sizes.layers, read_sliding_window(config, 0)),
                      .epsilon = 1e-5,
                      .padding_id = 11},
                     {read_rope(holder, sizes.head_dim, sizes.max_positions)});

  return build.finish([&](const std::string& module, int64_t index) {
    LayerSpec layer = build.block(module, index);
    std::get<AttentionSpec>(layer.mixer).growth = growth;
    return layer;
  });
}

}  // namespace shardlm
