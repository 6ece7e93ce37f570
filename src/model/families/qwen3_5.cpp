// Qwen3.5 puts Gated DeltaNet layers between layers of gated attention, which turn only a part of
// each head. Its norms' weights count from one. The larger models have experts, and share one.
#include <optional>
#include <utility>

#include "model/families/builder.h"
#include "model/families/delta_net.h"
#include "model/families/experts.h"
#include "model/families/families.h"
#include "model/families/unsupported.h"

namespace shardlm {
namespace {

constexpr LlamaSizes dense_defaults{.vocabulary = 248320,
                                    .mlp_width = 12288,
                                    .query_heads = 16,
                                    .kv_heads = 4,
                                    .head_dim = 256,
                                    .max_positions = 32768};

std::vector<bool> read_recurrent_layers(const JsonObject& config, int64_t layers) {
  if (config.has("layer_types")) return read_layer_types(config, layers, "linear_attention");
  const int64_t interval = config.find("full_attention_interval", layer_limits).value_or(4);
  std::vector<bool> recurs;
  for (int64_t layer = 1; layer <= layers; ++layer) {
    recurs.push_back(layer % interval != 0);
  }
  return recurs;
}

struct Qwen35Sizes {
  LlamaSizes dense;
  std::optional<ExpertSizes> experts;
};

Qwen35Sizes read_dense_sizes(const JsonObject& config) {
  return {read_llama_sizes(config, dense_defaults), std::nullopt};
}

Qwen35Sizes read_moe_sizes(const JsonObject& config) {
  LlamaSizes defaults = dense_defaults;
  defaults.hidden = 2048;
  defaults.layers = 40;
  defaults.kv_heads = 2;
  const LlamaSizes sizes = read_llama_sizes(config, defaults);
  ExpertSizes experts = read_expert_sizes(
      config, {.experts = 256, .chosen = 8, .width = 512, .normalizes = true}, sizes.layers);
  if (experts.experts == 0) config.fail("num_experts", "is 0, but every layer needs some");
  require_switch(config, "norm_topk_prob", true);
  require_number(config, "decoder_sparse_step", 1);
  if (config.is_set("mlp_only_layers")) {
    config.refuse("mlp_only_layers", "every layer of this family has experts");
  }
  experts.shared_width =
      config.find("shared_expert_intermediate_size", mlp_width_limits).value_or(512);
  return {sizes, experts};
}

LlamaBuilder qwen3_5_builder(const JsonObject& config, const LlamaSizes& sizes) {
  const bool has_bias = config.find<bool>("attention_bias").value_or(false);
  return {config,
          sizes,
          {.qkv_bias = has_bias,
           .output_bias = has_bias,
           .head_norms = true,
           .gated_attention = true,
           .norm_offset = 1},
          {read_partial_rope(config, sizes.head_dim, sizes.max_positions, 0.25)}};
}

LayerSpec add_block(LlamaBuilder& build, const JsonObject& config, const Qwen35Sizes& sizes,
                    const std::string& module, bool recurs) {
  LayerSpec layer{.mixer_norm = build.norm(module + ".input_layernorm"),
                  .mlp_norm = build.norm(module + ".post_attention_layernorm")};
  if (recurs) {
    layer.mixer = add_delta_net(build.spec(), config, module + ".linear_attn");
  } else {
    layer.mixer = build.attention(module + ".self_attn", /*layer=*/0);
  }
  if (sizes.experts) {
    layer.mlp = add_experts(build, module + ".mlp", *sizes.experts,
                            read_activation(config, "hidden_act", Activation::silu));
  } else {
    layer.mlp = build.mlp(module + ".mlp");
  }
  return layer;
}

ModelSpec build_model(const JsonObject& config, const Qwen35Sizes& sizes) {
  require_choice(config, "output_gate_type", {"silu", "swish"});
  // The state is kept in f32, which is at least what these ask for.
  require_choice(config, "mamba_ssm_dtype", {"float32", "bfloat16", "float16"});
  refuse_sliding_window(config, sizes.dense.max_positions);
  const std::vector<bool> recurs = read_recurrent_layers(config, sizes.dense.layers);
  LlamaBuilder build = qwen3_5_builder(config, sizes.dense);
  return build.finish([&](const std::string& module, int64_t index) {
    return add_block(build, config, sizes, module, recurs[index]);
  });
}

// Its one block drafts every token.
ModelSpec add_head_block(const JsonObject& config, const Qwen35Sizes& sizes, ModelSpec spec) {
  LlamaBuilder build = qwen3_5_builder(config, sizes.dense);
  ModelSpec& model = build.spec() = std::move(spec);
  model.prediction_head = {
      .embedding_norm = build.norm("mtp.pre_fc_norm_embedding"),
      .hidden_norm = build.norm("mtp.pre_fc_norm_hidden"),
      .join = add_linear(model, "mtp.fc", model.hidden, 2 * model.hidden, /*has_bias=*/false),
      .block = add_block(build, config, sizes, "mtp.layers.0", /*recurs=*/false),
      .final_norm = build.norm("mtp.norm")};
  return std::move(model);
}

}  // namespace

ModelSpec read_qwen3_5(const JsonObject& config) {
  return build_model(config, read_dense_sizes(config));
}

ModelSpec read_qwen3_5_moe(const JsonObject& config) {
  return build_model(config, read_moe_sizes(config));
}

ModelSpec add_qwen3_5_head(const JsonObject& config, ModelSpec spec) {
  return add_head_block(config, read_dense_sizes(config), std::move(spec));
}

ModelSpec add_qwen3_5_moe_head(const JsonObject& config, ModelSpec spec) {
  return add_head_block(config, read_moe_sizes(config), std::move(spec));
}

}  // namespace shardlm
