// OLMo 2 normalizes what a branch adds in place of what it reads, and its queries and keys over all
// heads at once. OLMo 3 adds local layers, with a rope of their own.
#include <utility>

#include "model/families/families.h"
#include "model/families/llama_like.h"
#include "model/families/unsupported.h"

namespace shardlm {
namespace {

constexpr LlamaSizes olmo_defaults{.vocabulary = 50304, .mlp_width = 11008, .max_positions = 2048};

ModelSpec build_olmo(const JsonObject& config, const LlamaSizes& sizes,
                     std::vector<int64_t> windows, std::vector<ConfiguredRope> ropes) {
  const bool has_bias = config.find<bool>("attention_bias").value_or(false);
  LlamaBuilder build(config, sizes,
                     {.qkv_bias = has_bias,
                      .output_bias = has_bias,
                      .windows = std::move(windows),
                      .epsilon = 1e-5,
                      .padding_id = 1},
                     std::move(ropes));

  return build.finish([&](const std::string& module, int64_t layer) {
    const std::string name = module + ".self_attn";
    AttentionSpec attention = build.attention(name, layer);
    attention.rope = attention.window == 0 ? 0 : 1;
    attention.query_norm = build.norm(name + ".q_norm", sizes.query_heads * sizes.head_dim);
    attention.key_norm = build.norm(name + ".k_norm", sizes.kv_heads * sizes.head_dim);
    attention.norms_span_heads = true;
    return LayerSpec{
        .mixer = attention,
        .mixer_output_norm = build.norm(module + ".post_attention_layernorm"),
        .mlp = build.mlp(module + ".mlp"),
        .mlp_output_norm = build.norm(module + ".post_feedforward_layernorm"),
    };
  });
}

}  // namespace

ModelSpec read_olmo2(const JsonObject& config) {
  const LlamaSizes sizes = read_llama_sizes(config, olmo_defaults);
  refuse_sliding_window(config, sizes.max_positions);
  return build_olmo(config, sizes, {}, {read_rope(config, sizes.head_dim, sizes.max_positions)});
}

ModelSpec read_olmo3(const JsonObject& config) {
  const LlamaSizes sizes = read_llama_sizes(config, olmo_defaults);
  return build_olmo(config, sizes,
                    read_layer_windows(config, sizes.layers, read_sliding_window(config),
                                       [](int64_t layer) { return (layer + 1) % 4 != 0; }),
                    read_ropes_by_layer_type(config, sizes.head_dim, sizes.max_positions, 5e5));
}

}  // namespace shardlm
