// Mistral: Llama with a sliding window.
#include "model/families/families.h"
#include "model/families/llama_like.h"

namespace shardlm {

ModelSpec read_mistral(const JsonObject& config) {
  const LlamaSizes sizes = read_llama_sizes(
      config, {.vocabulary = 32000, .mlp_width = 14336, .kv_heads = 8, .max_positions = 131072});
  const LlamaOptions options{
      .windows = read_layer_windows(config, sizes.layers, read_sliding_window(config), 0),
  };
  return build_llama_like(config, sizes, options);
}

}  // namespace shardlm
