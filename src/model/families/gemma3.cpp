// Gemma 3 puts several local layers, which see only a window, before each global one, and gives
// each kind a rope of its own. It normalizes what a branch adds as well as what it reads, and its
// norms' weights count from one.
#include <cmath>

#include "model/families/builder.h"
#include "model/families/families.h"
#include "model/families/llama_like.h"

namespace shardlm {
namespace {

constexpr LlamaSizes gemma3_sizes{.vocabulary = 262208,
                                  .hidden = 2304,
                                  .mlp_width = 9216,
                                  .layers = 26,
                                  .query_heads = 8,
                                  .kv_heads = 4,
                                  .head_dim = 256,
                                  .max_positions = 131072};
constexpr int64_t default_pattern = 6;

std::vector<int64_t> read_gemma_windows(const JsonObject& config, int64_t layers) {
  const int64_t window = read_sliding_window(config);
  if (config.has("layer_types")) return read_layer_windows(config, layers, window, 0);

  const int64_t pattern =
      config.find("sliding_window_pattern", layer_limits).value_or(default_pattern);
  // transformers writes this key, but never reads it.
  if (config.find<int64_t>("_sliding_window_pattern").value_or(pattern) != pattern) {
    config.refuse("_sliding_window_pattern",
                  "transformers would not follow it; set sliding_window_pattern or layer_types");
  }
  if (window == 0 && pattern > 1)
    config.fail("sliding_window", "is null, but local layers need it");
  std::vector<int64_t> windows;
  for (int64_t layer = 1; layer <= layers; ++layer) {
    windows.push_back(layer % pattern == 0 ? 0 : window);
  }
  return windows;
}

}  // namespace

ModelSpec read_gemma3(const JsonObject& config) {
  const LlamaSizes sizes = read_llama_sizes(config, gemma3_sizes);
  const Activation activation = read_activation(config, "hidden_activation", Activation::gelu_tanh);
  const double divisor = config.find<double>("query_pre_attn_scalar", {1e-6, 1e9}).value_or(256);
  const bool has_bias = config.find<bool>("attention_bias").value_or(false);
  LlamaBuilder build(config, sizes,
                     {.qkv_bias = has_bias,
                      .output_bias = has_bias,
                      .head_norms = true,
                      .windows = read_gemma_windows(config, sizes.layers),
                      .norm_offset = 1,
                      .ties_head = true,
                      .padding_id = 0},
                     read_global_and_local_ropes(config, sizes.head_dim, sizes.max_positions));
  // transformers rounds this to the residual's type, which here is f32 in every weight format.
  build.spec().embedding_scale = static_cast<float>(std::sqrt(static_cast<double>(sizes.hidden)));

  return build.finish([&](const std::string& module, int64_t layer) {
    AttentionSpec attention = build.attention(module + ".self_attn", layer);
    attention.scale = static_cast<float>(1 / std::sqrt(divisor));
    attention.rope = attention.window == 0 ? 0 : 1;
    return LayerSpec{
        .mixer_norm = build.norm(module + ".input_layernorm"),
        .mixer = attention,
        .mixer_output_norm = build.norm(module + ".post_attention_layernorm"),
        .mlp_norm = build.norm(module + ".pre_feedforward_layernorm"),
        .mlp = build.mlp(module + ".mlp", sizes.mlp_width, activation),
        .mlp_output_norm = build.norm(module + ".post_feedforward_layernorm"),
    };
  });
}

}  // namespace shardlm
