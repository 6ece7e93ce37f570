// Qwen2's attention, with a mixture of experts and a shared one in some layers or all.
#include "model/families/builder.h"
#include "model/families/experts.h"
#include "model/families/families.h"

namespace shardlm {

ModelSpec read_qwen2_moe(const JsonObject& config) {
  const LlamaSizes sizes = read_llama_sizes(config, {.vocabulary = 151936,
                                                     .hidden = 2048,
                                                     .mlp_width = 5632,
                                                     .layers = 24,
                                                     .query_heads = 16,
                                                     .kv_heads = 16,
                                                     .max_positions = 32768});
  ExpertSizes experts =
      read_expert_sizes(config, {.experts = 60, .chosen = 4, .width = 1408}, sizes.layers);
  experts.normalizes = config.find<bool>("norm_topk_prob").value_or(false);
  experts.shared_width =
      config.find("shared_expert_intermediate_size", mlp_width_limits).value_or(5632);
  const Activation activation = read_activation(config, "hidden_act", Activation::silu);
  const std::vector<bool> has_experts = read_expert_layers(config, experts, sizes.layers);

  // Unlike in Qwen2, the window is for every other one of the first layers.
  const bool slides = config.find<bool>("use_sliding_window").value_or(false);
  const int64_t end = config.find<int64_t>("max_window_layers").value_or(28);
  const std::vector<int64_t> windows =
      read_layer_windows(config, sizes.layers, slides ? read_sliding_window(config) : 0,
                         [&](int64_t layer) { return layer % 2 == 0 && layer < end; });
  LlamaBuilder build(config, sizes,
                     {.qkv_bias = config.find<bool>("qkv_bias").value_or(true), .windows = windows},
                     {read_rope(config, sizes.head_dim, sizes.max_positions)});

  return build.finish([&](const std::string& module, int64_t index) {
    if (!has_experts[index]) return build.block(module, index);
    return build.block(module, index,
                       [&] { return add_experts(build, module + ".mlp", experts, activation); });
  });
}

}  // namespace shardlm
