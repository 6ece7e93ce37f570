// SmolLM3: Llama with no rope (NoPE) in every few layers, which may slide a window instead.
#include "model/families/builder.h"
#include "model/families/families.h"
#include "model/families/llama_like.h"

namespace shardlm {
namespace {

// Despite its name, `no_rope_layers` has 1 for a layer with rope.
std::vector<int64_t> read_rope_flags(const JsonObject& config, int64_t layers) {
  if (auto flags = config.find<std::vector<int64_t>>("no_rope_layers")) {
    if (std::ssize(*flags) < layers) config.refuse("no_rope_layers", "there are more layers");
    return *flags;
  }
  const int64_t interval = config.find("no_rope_layer_interval", layer_limits).value_or(4);
  std::vector<int64_t> flags;
  for (int64_t layer = 1; layer <= layers; ++layer) {
    flags.push_back(layer % interval);
  }
  return flags;
}

}  // namespace

ModelSpec read_smollm3(const JsonObject& config) {
  const LlamaSizes sizes = read_llama_sizes(config, {.vocabulary = 128256,
                                                     .hidden = 2048,
                                                     .mlp_width = 11008,
                                                     .layers = 36,
                                                     .query_heads = 16,
                                                     .kv_heads = 4,
                                                     .max_positions = 32768});
  const std::vector<int64_t> has_rope = read_rope_flags(config, sizes.layers);
  const bool slides = config.find<bool>("use_sliding_window").value_or(false);
  const bool has_bias = config.find<bool>("attention_bias").value_or(false);
  const LlamaOptions options{
      .qkv_bias = has_bias,
      .output_bias = has_bias,
      .mlp_bias = config.find<bool>("mlp_bias").value_or(false),
      .windows =
          read_layer_windows(config, sizes.layers, slides ? read_sliding_window(config, 0) : 0,
                             [&](int64_t layer) { return has_rope[layer] == 0; }),
      .ties_head = true,
      .padding_id = 128004,
  };
  LlamaBuilder build(config, sizes, options,
                     {read_rope(config, sizes.head_dim, sizes.max_positions, {.theta = 2e6})});

  return build.finish([&](const std::string& module, int64_t index) {
    LayerSpec layer = build.block(module, index);
    if (has_rope[index] == 0) std::get<AttentionSpec>(layer.mixer).rope.reset();
    return layer;
  });
}

}  // namespace shardlm
