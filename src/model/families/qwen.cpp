// Qwen2 is Llama with biases on queries, keys and values. Qwen3 drops those, and normalizes each
// head of the queries and keys. Both may slide a window in their later layers.
#include "model/families/families.h"
#include "model/families/llama_like.h"

namespace shardlm {
namespace {

constexpr LlamaSizes qwen_defaults{
    .vocabulary = 151936, .mlp_width = 22016, .kv_heads = 32, .max_positions = 32768};

std::vector<int64_t> read_qwen_windows(const JsonObject& config, int64_t layers) {
  const bool slides = config.find<bool>("use_sliding_window").value_or(false);
  return read_layer_windows(config, layers, slides ? read_sliding_window(config) : 0,
                            config.find<int64_t>("max_window_layers").value_or(28));
}

}  // namespace

ModelSpec read_qwen2(const JsonObject& config) {
  const LlamaSizes sizes = read_llama_sizes(config, qwen_defaults);
  const LlamaOptions options{.qkv_bias = true, .windows = read_qwen_windows(config, sizes.layers)};
  return build_llama_like(config, sizes, options);
}

ModelSpec read_qwen3(const JsonObject& config) {
  LlamaSizes defaults = qwen_defaults;
  defaults.head_dim = 128;
  const LlamaSizes sizes = read_llama_sizes(config, defaults);

  const bool attention_bias = config.find<bool>("attention_bias").value_or(false);
  const LlamaOptions options{
      .qkv_bias = attention_bias,
      .output_bias = attention_bias,
      .head_norms = true,
      .windows = read_qwen_windows(config, sizes.layers),
  };
  return build_llama_like(config, sizes, options);
}

}  // namespace shardlm
