// Qwen3's attention, with a mixture of experts in place of the MLP in some layers or all.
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
  const std::vector<bool> has_experts = read_expert_layers(config, experts, sizes.layers);

  const bool has_bias = config.find<bool>("attention_bias").value_or(false);
  const bool slides = config.find<bool>("use_sliding_window").value_or(false);
  const std::vector<int64_t> windows(sizes.layers, slides ? read_sliding_window(config) : 0);
  LlamaBuilder build(
      config, sizes,
      {.qkv_bias = has_bias, .output_bias = has_bias, .head_norms = true, .windows = windows},
      {read_rope(config, sizes.head_dim, sizes.max_positions)});

  return build.finish([&](const std::string& module, int64_t index) {
    if (!has_experts[index]) return build.block(module, index);
    return build.block(module, index,
                       [&] { return add_experts(build, module + ".mlp", experts, activation); });
  });
}

}  // namespace shardlm
