// Tells by its name whether a key that no code has read may change a model's results. Configs also
// hold the notes of whatever tools have touched them, so not every such key can be refused.
#include <algorithm>
#include <array>
#include <ranges>

#include "model/families/unsupported.h"

namespace shardlm {
namespace {

constexpr auto words_of_architecture = std::to_array<std::string_view>(
    {"act",     "activation", "attention",   "attn",     "bias",      "cap",       "clamp",
     "clip",    "conv",       "dim",         "embed",    "eps",       "epsilon",   "expert",
     "experts", "factor",     "ffn",         "gate",     "head",      "heads",     "hidden",
     "kv",      "layer",      "layernorm",   "layers",   "logit",     "logits",    "mlp",
     "moe",     "multiplier", "norm",        "position", "qk",        "qkv",       "residual",
     "rope",    "rotary",     "router",      "routing",  "scale",     "scaling",   "sink",
     "sinks",   "softcap",    "softcapping", "window",   "embedding", "embeddings"});

// They say how to train, to draft or to take images.
constexpr auto harmless_words = std::to_array<std::string_view>(
    {"audio", "aux", "dropout", "image", "implementation", "initializer", "jitter", "mm", "mtp",
     "nextn", "pdrop", "token", "video", "vision"});

// The families read these only where other keys give them a meaning.
constexpr auto dormant_keys = std::to_array<std::string_view>({"full_attention_interval",
                                                               "global_head_dim",
                                                               "heads_per_ngram",
                                                               "hidden_act",
                                                               "indexer_head_dim",
                                                               "indexer_kv_heads",
                                                               "indexer_n_heads",
                                                               "linear_conv_kernel_dim",
                                                               "linear_key_head_dim",
                                                               "linear_num_key_heads",
                                                               "linear_num_value_heads",
                                                               "linear_value_head_dim",
                                                               "max_window_layers",
                                                               "moe_intermediate_size",
                                                               "no_rope_layer_interval",
                                                               "norm_topk_prob",
                                                               "num_experts",
                                                               "num_experts_per_tok",
                                                               "num_global_key_value_heads",
                                                               "number_of_conv_states",
                                                               "original_max_position_embeddings",
                                                               "output_hidden_states",
                                                               "output_router_logits",
                                                               "partial_rotary_factor",
                                                               "ple_conv_kernel_size",
                                                               "ple_embed_dim",
                                                               "rope_theta",
                                                               "sliding_window",
                                                               "top_k_experts",
                                                               "vocab_size_per_layer_input"});

bool may_change_results(std::string_view key) {
  const auto has_any_of = [&](std::span<const std::string_view> words) {
    return std::ranges::any_of(key | std::views::split('_'), [&](const auto& word) {
      return std::ranges::count(words, std::string_view(word.begin(), word.end())) > 0;
    });
  };
  return has_any_of(words_of_architecture) && !has_any_of(harmless_words) &&
         std::ranges::count(dormant_keys, key) == 0;
}

}  // namespace

void refuse_unknown_keys(const JsonObject& config, const std::set<std::string>& read) {
  for (const std::string& key : config.keys()) {
    if (read.contains(key) || !config.is_set(key) || !may_change_results(key)) continue;
    config.fail(printable(key),
                "is set, but is no key of this family that we know, and may change the results. If "
                "the model does not depend on it, remove the key");
  }
}

}  // namespace shardlm
