#include "model/families/hybrid.h"

#include <utility>

#include "model/families/builder.h"
#include "model/families/delta_net.h"
#include "model/families/unsupported.h"

namespace shardlm {
namespace {

LayerSpec add_block(LlamaBuilder& build, const JsonObject& config, const HybridSizes& sizes,
                    const std::string& module, bool recurs, bool has_experts) {
  LayerSpec layer{.mixer_norm = build.norm(module + ".input_layernorm"),
                  .mlp_norm = build.norm(module + ".post_attention_layernorm")};
  add_hybrid_branches(build, config, sizes, module, recurs, has_experts, layer);
  return layer;
}

}  // namespace

HybridSizes read_hybrid_moe_sizes(const JsonObject& config, const LlamaSizes& defaults,
                                  ExpertSizes expert_defaults) {
  const LlamaSizes sizes = read_llama_sizes(config, defaults);
  expert_defaults.width = 512;
  ExpertSizes experts = read_expert_sizes(config, expert_defaults, sizes.layers);
  if (experts.experts == 0) config.fail("num_experts", "is 0, but every layer needs some");
  require_number(config, "decoder_sparse_step", 1);
  if (config.is_set("mlp_only_layers")) {
    config.refuse("mlp_only_layers", "every layer of this family has experts");
  }
  experts.shared_width =
      config.find("shared_expert_intermediate_size", mlp_width_limits).value_or(512);
  return {sizes, experts, std::vector(sizes.layers, true)};
}

bool is_indexed_type(std::string_view layer_type) {
  return layer_type == "indexed_attention" || layer_type == "qwen_sparse_attention";
}

std::vector<bool> read_recurrent_layers(const JsonObject& config, const LlamaSizes& sizes,
                                        bool has_indexer) {
  // The state is kept in f32, which is at least what these ask for.
  require_choice(config, "mamba_ssm_dtype", {"float32", "bfloat16", "float16"});
  refuse_sliding_window(config, sizes.max_positions);
  if (config.has("layer_types")) {
    return read_layer_types(config, sizes.layers, "linear_attention",
                            has_indexer ? is_indexed_type : nullptr);
  }
  const int64_t interval = config.find("full_attention_interval", layer_limits).value_or(4);
  std::vector<bool> recurs;
  for (int64_t layer = 1; layer <= sizes.layers; ++layer) {
    recurs.push_back(layer % interval != 0);
  }
  return recurs;
}

LlamaBuilder hybrid_builder(const JsonObject& config, const LlamaSizes& sizes,
                            double default_turned_part) {
  const bool has_bias = config.find<bool>("attention_bias").value_or(false);
  return {config,
          sizes,
          {.qkv_bias = has_bias,
           .output_bias = has_bias,
           .head_norms = true,
           .gated_attention = true,
           .norm_offset = 1},
          {read_partial_rope(config, sizes.head_dim, sizes.max_positions, default_turned_part)}};
}

void add_hybrid_branches(LlamaBuilder& build, const JsonObject& config, const HybridSizes& sizes,
                         const std::string& module, bool recurs, bool has_experts,
                         LayerSpec& layer) {
  if (recurs) {
    layer.mixer =
        add_delta_net(build.spec(), config, module + ".linear_attn", sizes.is_fused_by_key_head);
  } else {
    layer.mixer = build.attention(module + ".self_attn", /*layer=*/0);
  }
  if (has_experts) {
    layer.mlp = add_experts(build, module + ".mlp", sizes.experts,
                            read_activation(config, "hidden_act", Activation::silu));
  } else {
    layer.mlp = build.mlp(module + ".mlp");
  }
}

ModelSpec build_hybrid(const JsonObject& config, const HybridSizes& sizes) {
  require_choice(config, "output_gate_type", {"silu", "swish"});
  const std::vector<bool> recurs = read_recurrent_layers(config, sizes.dense);
  LlamaBuilder build = hybrid_builder(config, sizes.dense);
  return build.finish([&](const std::string& module, int64_t index) {
    return add_block(build, config, sizes, module, recurs[index], sizes.has_experts[index]);
  });
}

ModelSpec add_hybrid_head(const JsonObject& config, const HybridSizes& sizes, ModelSpec spec) {
  LlamaBuilder build = hybrid_builder(config, sizes.dense);
  ModelSpec& model = build.spec() = std::move(spec);
  model.prediction_head = {
      .embedding_norm = build.norm("mtp.pre_fc_norm_embedding"),
      .hidden_norm = build.norm("mtp.pre_fc_norm_hidden"),
      .join = add_linear(model, "mtp.fc", model.hidden, 2 * model.hidden, /*has_bias=*/false),
      .block = add_block(build, config, sizes, "mtp.layers.0", /*recurs=*/false,
                         sizes.has_experts.front()),
      .final_norm = build.norm("mtp.norm")};
  return std::move(model);
}

}  // namespace shardlm
