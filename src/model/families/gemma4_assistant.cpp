// Gemma 4's drafter is a checkpoint of its own, made for one model. Each of its layers reads the
// cache of that model's last layer of the same type.
//
// The small ones also rank clusters of tokens, so as to score only a few. That is left out: their
// whole head is a fortieth of what the model reads for a token.
#include <utility>

#include "formats/weights/tensor_names.h"
#include "model/families/builder.h"
#include "model/families/families.h"
#include "model/families/gemma4_blocks.h"
#include "model/families/unsupported.h"

namespace shardlm {
namespace {

constexpr std::string_view other_drafter = "; give the drafter that was made for this model";

// Has the layer read the model's last of its type, which must have the same heads and rope.
void borrow_cache(const JsonObject& config, const ModelSpec& model, const RopeSpec& rope,
                  AttentionSpec& own) {
  for (int64_t layer = model.last_caching_layer(); layer >= 0; --layer) {
    const auto& lender = std::get<AttentionSpec>(model.layers[layer].mixer);
    if (lender.rope != own.rope) continue;
    if (lender.kv_heads != own.kv_heads || lender.head_dim != own.head_dim ||
        model.ropes.at(own.rope.value()).frequencies != rope.frequencies || lender.window == 1) {
      break;
    }
    own.kv_layer = layer;
    own.lender_heads = lender.query_heads;
    // The token that it reads has no keys yet, and its window is that token's.
    if (own.window > 0) own.window = std::max<int64_t>(1, std::min(own.window, lender.window) - 1);
    return;
  }
  config.fail("text_config",
              fmt::format("has other heads or ropes than the model{}", other_drafter));
}

}  // namespace

ModelSpec add_gemma4_assistant(const JsonObject& outer, ModelSpec model) {
  if (!model.family.starts_with("gemma4")) {
    outer.refuse("model_type", fmt::format("it drafts only for Gemma 4, not for {}", model.family));
  }
  const auto config = outer.get<JsonObject>("text_config");
  const bool is_unified = config.find<std::string>("model_type") == "gemma4_unified_text";
  const LlamaSizes sizes = read_gemma4_sizes(config, model.context);
  const int64_t backbone = outer.find<int64_t>("backbone_hidden_size").value_or(1536);
  if (backbone != model.hidden || sizes.hidden > backbone || sizes.vocabulary != model.vocabulary) {
    outer.fail("backbone_hidden_size",
               fmt::format("is {}, with {} tokens, but the model has {} and {}{}", backbone,
                           sizes.vocabulary, model.hidden, model.vocabulary, other_drafter));
  }
  for (const std::string_view key :
       {"enable_moe_block", "hidden_size_per_layer_input", "use_double_wide_mlp"}) {
    require_switch(config, key, false);
  }
  const Gemma4Attention attention(config, sizes, is_unified ? 1024 : 512, /*has_no_keys=*/true);
  const Activation activation = read_activation(config, "hidden_activation", Activation::gelu_tanh);

  LlamaBuilder build(config, sizes, {}, attention.ropes());
  ModelSpec& spec = build.spec();
  spec.parameters = model.parameters;
  const auto named = [](std::string_view name) {
    return fmt::format("{}{}", prediction_head_prefix, name);
  };
  const bool is_tied = outer.find<bool>("tie_word_embeddings").value_or(true);
  AssistantSpec assistant{
      .join = add_linear(spec, named("pre_projection"), sizes.hidden, 2 * backbone, false),
      .final_norm = build.norm(named("model.norm")),
      .to_hidden = add_linear(spec, named("post_projection"), backbone, sizes.hidden, false),
      .head = add_matrix(spec, named(is_tied ? "model.embed_tokens" : "lm_head"), sizes.vocabulary,
                         sizes.hidden)};
  for (int64_t index = 0; index < sizes.layers; ++index) {
    const std::string module = named(fmt::format("model.layers.{}", index));
    AttentionSpec mixer = attention.add(build, module + ".self_attn", index);
    borrow_cache(outer, model, attention.ropes().at(mixer.rope.value()).rope, mixer);
    assistant.blocks.push_back(add_gemma4_block(
        build, module, mixer, build.mlp(module + ".mlp", sizes.mlp_width, activation)));
  }
  model.parameters = std::move(spec.parameters);
  model.assistant = std::move(assistant);
  return model;
}

}  // namespace shardlm
