// Qwen3's attention, with a mixture of experts in place of the MLP in some layers or all.
#include <algorithm>

#include "model/families/builder.h"
#include "model/families/experts.h"
#include "model/families/families.h"

namespace shardlm {

ModelSpec read_qwen3_moe(const JsonObject& config) {
  const LlamaSizes sizes = read_llama_sizes(config, {.vocabulary = 151936,
                                                     .hidden = 2048,
                                                     .mlp_width = 6144,
                                                     .layers = 24,
                                                     .kv_heads = 4,
                                                     .max_positions = 32768});
  ExpertSizes experts =
      read_expert_sizes(config, {.experts = 128, .chosen = 8, .width = 768}, sizes.layers);
  experts.normalizes = config.find<bool>("norm_topk_prob").value_or(false);
  const Activation activation = read_activation(config, "hidden_act", Activation::silu);

  const int64_t step = config.find("decoder_sparse_step", layer_limits).value_or(1);
  const auto dense_layers = config.find<std::vector<int64_t>>("mlp_only_layers");
  const auto has_experts = [&](int64_t layer) {
    return experts.experts > 0 && (layer + 1) % step == 0 &&
           !(dense_layers && std::ranges::count(*dense_layers, layer) > 0);
  };

  const bool has_bias = config.find<bool>("attention_bias").value_or(false);
  const bool slides = config.find<bool>("use_sliding_window").value_or(false);
  const std::vector<int64_t> windows(sizes.layers, slides ? read_sliding_window(config) : 0);
  LlamaBuilder build(
      config, sizes,
      {.qkv_bias = has_bias, .output_bias = has_bias, .head_norms = true, .windows = windows},
      {read_rope(config, sizes.head_dim, sizes.max_positions)});

  return build.finish([&](const std::string& module, int64_t index) {
    LayerSpec layer{.mixer_norm = build.norm(module + ".input_layernorm"),
                    .mixer = build.attention(module + ".self_attn", index),
                    .mlp_norm = build.norm(module + ".post_attention_layernorm")};
    if (has_experts(index)) {
      layer.mlp = add_experts(build, module + ".mlp", experts, activation);
    } else {
      layer.mlp = build.mlp(module + ".mlp");
    }
    return layer;
  });
}

}  // namespace shardlm
