// Granite: Llama with constant factors on the embedding, attention's scores, what each branch adds,
// and the logits.
#include "model/families/families.h"
#include "model/families/llama_like.h"
#include "model/families/unsupported.h"

namespace shardlm {

ModelSpec read_granite(const JsonObject& config) {
  const LlamaSizes sizes =
      read_llama_sizes(config, {.vocabulary = 32000, .mlp_width = 11008, .max_positions = 2048});
  refuse_sliding_window(config, sizes.max_positions);
  const bool has_bias = config.find<bool>("attention_bias").value_or(false);
  ModelSpec spec = build_llama_like(config, sizes,
                                    {.qkv_bias = has_bias,
                                     .output_bias = has_bias,
                                     .mlp_bias = config.find<bool>("mlp_bias").value_or(false)});

  const auto factor = [&](std::string_view key) {
    return static_cast<float>(config.find<double>(key, {1e-9, 1e9}).value_or(1));
  };
  spec.embedding_scale = factor("embedding_multiplier");
  spec.logit_scale = 1 / factor("logits_scaling");
  for (LayerSpec& layer : spec.layers) {
    std::get<AttentionSpec>(layer.mixer).scale = factor("attention_multiplier");
    layer.output_scale = factor("residual_multiplier");
  }
  return spec;
}

}  // namespace shardlm
