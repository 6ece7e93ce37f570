// Gemma 4 has Gemma 3's local and global layers, but the global ones have wider heads, of which the
// rope turns a part. Its sizes add different things: experts beside each MLP, values that are the
// keys, an input for each layer, and last layers that read the keys and values of earlier ones.
#include <cmath>

#include "model/families/builder.h"
#include "model/families/experts.h"
#include "model/families/families.h"
#include "model/families/gemma4_blocks.h"
#include "model/families/unsupported.h"

namespace shardlm {
namespace {

struct Gemma4Defaults {
  int64_t max_positions = 131072;
  int64_t window = 512;
  // The unified models have neither per-layer inputs nor experts.
  bool is_unified = false;
};

ParameterId add_ones(ModelSpec& spec, const std::string& name, int64_t size) {
  return add_parameter(spec, {.name = name, .rows = size, .is_vector = true, .is_gain = true});
}

float root_of(int64_t size) {
  return static_cast<float>(std::sqrt(static_cast<double>(size)));
}

ExpertSizes read_gemma_experts(const JsonObject& config, int64_t layers) {
  const auto chosen = config.get<int64_t>("top_k_experts", {1, 4096});
  const auto width = config.get("moe_intermediate_size", mlp_width_limits);
  require_number(config, "num_experts_per_tok", static_cast<double>(chosen));
  const ExpertSizes sizes = read_expert_sizes(config,
                                              {.chosen = chosen,
                                               .width = width,
                                               .normalizes = true,
                                               .router = ".router.proj",
                                               .is_only_stacked = true},
                                              layers);
  if (sizes.experts == 0) config.fail("num_experts", "is missing, but enable_moe_block is set");
  return sizes;
}

MlpAndExpertsSpec add_experts_beside(LlamaBuilder& build, const std::string& module,
                                     const DenseMlpSpec& dense, const ExpertSizes& sizes) {
  ModelSpec& spec = build.spec();
  MlpAndExpertsSpec both{dense, build.norm(module + ".post_feedforward_layernorm_1"),
                         build.norm(module + ".pre_feedforward_layernorm_2"),
                         add_experts(build, module, sizes, dense.activation),
                         build.norm(module + ".post_feedforward_layernorm_2")};
  both.experts.router_norm = {NormKind::rms, both.experts_norm.epsilon,
                              add_ones(spec, module + ".router.scale", spec.hidden)};
  both.experts.score_scale = 1 / root_of(spec.hidden);
  both.experts.expert_scales = add_ones(spec, module + ".router.per_expert_scale", sizes.experts);
  return both;
}

LayerInputsSpec add_layer_inputs(LlamaBuilder& build, const JsonObject& config, int64_t layers,
                                 int64_t width) {
  ModelSpec& spec = build.spec();
  const int64_t rows =
      config.find("vocab_size_per_layer_input", vocabulary_limits).value_or(262144);
  if (rows < spec.vocabulary) {
    config.refuse("vocab_size_per_layer_input",
                  fmt::format("each of the {} tokens needs a row", spec.vocabulary));
  }
  LayerInputsSpec inputs{
      add_matrix(spec, "model.embed_tokens_per_layer", rows, layers * width), root_of(width),
      add_linear(spec, "model.per_layer_model_projection", layers * width, spec.hidden, false),
      build.norm("model.per_layer_projection_norm", width)};
  spec.parameters.at(inputs.table).is_table = true;
  // The same as dividing the projection by the root of the hidden size.
  inputs.norm.epsilon *= static_cast<float>(spec.hidden);
  return inputs;
}

ModelSpec build_gemma4(const JsonObject& config, const Gemma4Defaults& defaults) {
  const LlamaSizes sizes = read_gemma4_sizes(config, defaults.max_positions);
  const Gemma4Attention attention(config, sizes, defaults.window);
  const Activation activation = read_activation(config, "hidden_activation", Activation::gelu_tanh);
  const bool widens_mlp = config.find<bool>("use_double_wide_mlp").value_or(false);
  const int64_t input_width =
      config.find<int64_t>("hidden_size_per_layer_input", {0, defaults.is_unified ? 0 : 4096})
          .value_or(defaults.is_unified ? 0 : 256);
  if (defaults.is_unified) require_switch(config, "enable_moe_block", false);
  std::optional<ExpertSizes> experts;
  if (config.is_set("enable_moe_block")) experts = read_gemma_experts(config, sizes.layers);

  LlamaBuilder build(config, sizes, {.ties_head = true, .padding_id = 0}, attention.ropes());
  ModelSpec& spec = build.spec();
  spec.embedding_scale = root_of(sizes.hidden);
  spec.logit_cap =
      static_cast<float>(config.find<double>("final_logit_softcapping", {1e-3, 1e9}).value_or(0));
  if (input_width > 0)
    spec.layer_inputs = add_layer_inputs(build, config, sizes.layers, input_width);

  return build.finish([&](const std::string& module, int64_t index) {
    const AttentionSpec mixer = attention.add(build, module + ".self_attn", index);
    const int64_t width = sizes.mlp_width * (widens_mlp && mixer.kv_layer ? 2 : 1);
    const DenseMlpSpec dense = build.mlp(module + ".mlp", width, activation);
    LayerSpec layer = add_gemma4_block(build, module, mixer, dense);
    if (experts) layer.mlp = add_experts_beside(build, module, dense, *experts);
    if (input_width == 0) return layer;
    layer.input_gate = {
        activation,
        add_linear(spec, module + ".per_layer_input_gate", input_width, spec.hidden, false),
        add_linear(spec, module + ".per_layer_projection", spec.hidden, input_width, false),
        build.norm(module + ".post_per_layer_input_norm")};
    return layer;
  });
}

}  // namespace

ModelSpec read_gemma4(const JsonObject& config) {
  return build_gemma4(config, {});
}

ModelSpec read_gemma4_unified(const JsonObject& config) {
  return build_gemma4(config, {.max_positions = 262144, .window = 1024, .is_unified = true});
}

}  // namespace shardlm
