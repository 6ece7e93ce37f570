// OpenAI's gpt-oss: attention with sinks, in turn over a window and over everything, and experts
// with biases and a clamped activation.
#include <fmt/format.h>

#include "formats/weights/quantization.h"
#include "model/families/builder.h"
#include "model/families/experts.h"
#include "model/families/families.h"
#include "model/families/unsupported.h"

namespace shardlm {
namespace {

constexpr std::string_view gpt_oss_rope = R"({"rope_type": "yarn", "rope_theta": 150000,
    "factor": 32, "truncate": false, "original_max_position_embeddings": 4096})";

ExpertsSpec add_clamped_experts(LlamaBuilder& build, const std::string& module,
                                const ExpertSizes& sizes, bool is_mxfp4) {
  ModelSpec& spec = build.spec();
  ExpertsSpec mixture{
      .router = add_linear(spec, module + ".router", sizes.experts, spec.hidden, /*has_bias=*/true),
      .chosen = sizes.chosen,
      .normalizes = true};
  spec.parameters.at(mixture.router.weight).stays_unquantized = true;
  for (int64_t index = 0; index < sizes.experts; ++index) {
    const DenseMlpSpec expert = build.mlp(fmt::format("{}.experts.{}", module, index), sizes.width,
                                          Activation::clamped_silu);
    const auto stack = [&](ProjectionSpec part, const char* name, int64_t first_row,
                           int64_t parts) {
      const int64_t rows = spec.parameters.at(part.weight).rows;
      StackedPlace place{module + name, index,         sizes.experts,       first_row,
                         parts * rows,  {parts, rows}, /*transposed=*/true, /*is_only_form=*/true,
                         is_mxfp4};
      spec.parameters.at(part.weight).stacked = place;
      place.name += "_bias";
      place.is_mxfp4 = false;
      spec.parameters.at(part.bias.value()).stacked = place;
    };
    stack(expert.gate.value(), ".experts.gate_up_proj", 0, 2);
    stack(expert.up, ".experts.gate_up_proj", sizes.width, 2);
    stack(expert.down, ".experts.down_proj", 0, 1);
    mixture.routed.push_back(expert);
  }
  return mixture;
}

}  // namespace

ModelSpec read_gpt_oss(const JsonObject& config) {
  const LlamaSizes sizes =
      read_llama_sizes(config, {.vocabulary = 201088,
                                .hidden = 2880,
                                .mlp_width = 2880,
                                .layers = 36,
                                .query_heads = 64,
                                .kv_heads = 8,
                                .head_dim = config.is_null("head_dim") ? 0 : 64,
                                .max_positions = 131072});
  const ExpertSizes experts = read_expert_sizes(
      config, {.experts = 128, .chosen = 4, .width = sizes.mlp_width}, sizes.layers);
  if (experts.experts == 0) config.fail("num_local_experts", "is 0, but every layer has experts");
  const ConfiguredRope rope =
      read_rope_or(JsonObject::parse(gpt_oss_rope, "gpt_oss's default rope"), config,
                   sizes.head_dim, sizes.max_positions);

  // transformers reads none of these, and OpenAI's own code most of them.
  require_choice(config, "hidden_act", {"silu", "swish"});
  require_number(config, "swiglu_limit", clamp_limit);
  require_number(config, "swiglu_alpha", 1.702);
  require_number(config, "experts_per_token", static_cast<double>(experts.chosen));
  require_number(config, "moe_intermediate_size", static_cast<double>(sizes.mlp_width));
  if (const int64_t context = rope.rope.yarn_context; context > 0) {
    require_number(config, "initial_context_length", static_cast<double>(context));
    require_number(config, "rope_scaling_factor", rope.rope.factor);
  }
  const bool is_mxfp4 = has_mxfp4_experts(config);
  if (is_mxfp4 &&
      (sizes.hidden % mxfp4_block_columns != 0 || experts.width % mxfp4_block_columns != 0)) {
    config.fail("quantization_config",
                "says MXFP4, whose blocks of 32 must divide hidden_size and intermediate_size");
  }

  const bool has_bias = config.find<bool>("attention_bias").value_or(true);
  const std::vector<int64_t> windows =
      read_layer_windows(config, sizes.layers, read_sliding_window(config, 128),
                         [](int64_t layer) { return layer % 2 == 0; });
  LlamaBuilder build(config, sizes,
                     {.qkv_bias = has_bias,
                      .output_bias = has_bias,
                      .mlp_bias = true,
                      .windows = windows,
                      .epsilon = 1e-5},
                     {rope});
  return build.finish([&](const std::string& module, int64_t index) {
    const NormSpec norm = build.norm(module + ".input_layernorm");
    AttentionSpec attention = build.attention(module + ".self_attn", index);
    attention.sinks = add_parameter(
        build.spec(),
        {.name = module + ".self_attn.sinks", .rows = sizes.query_heads, .is_vector = true});
    return LayerSpec{.mixer_norm = norm,
                     .mixer = attention,
                     .mlp_norm = build.norm(module + ".post_attention_layernorm"),
                     .mlp = add_clamped_experts(build, module + ".mlp", experts, is_mxfp4)};
  });
}

}  // namespace shardlm
