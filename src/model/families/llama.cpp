// Llama 1 to 3, and the many models that take its layout, such as SmolLM2.
#include "model/families/families.h"
#include "model/families/llama_like.h"

namespace shardlm {

ModelSpec read_llama(const JsonObject& config) {
  const LlamaSizes sizes =
      read_llama_sizes(config, {.vocabulary = 32000, .mlp_width = 11008, .max_positions = 2048});

  // transformers ignores it while reading a prompt and applies it while generating.
  if (config.has("sliding_window") && read_sliding_window(config) < sizes.max_positions) {
    config.refuse("sliding_window",
                  "Llama has no sliding window; remove the key, or set model_type to mistral");
  }

  const bool attention_bias = config.find<bool>("attention_bias").value_or(false);
  const LlamaOptions options{
      .qkv_bias = attention_bias,
      .output_bias = attention_bias,
      .mlp_bias = config.find<bool>("mlp_bias").value_or(false),
  };
  return build_llama_like(config, sizes, options);
}

}  // namespace shardlm
