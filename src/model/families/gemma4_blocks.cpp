#include "model/families/gemma4_blocks.h"

#include <fmt/format.h>
#include <charconv>

#include "model/families/builder.h"
#include "model/families/unsupported.h"

namespace shardlm {
namespace {

constexpr Limits<int64_t> head_dim_limits{2, max_head_dim};

}  // namespace

LlamaSizes read_gemma4_sizes(const JsonObject& config, int64_t default_positions) {
  return read_llama_sizes(config, {.vocabulary = 262144,
                                   .hidden = 2304,
                                   .mlp_width = 9216,
                                   .layers = 30,
                                   .query_heads = 8,
                                   .kv_heads = 4,
                                   .head_dim = 256,
                                   .max_positions = default_positions});
}

Gemma4Attention::Gemma4Attention(const JsonObject& config, const LlamaSizes& sizes,
                                 int64_t default_window, bool has_no_keys)
    : sizes_(sizes),
      windows_(read_layer_windows(config, sizes.layers, read_sliding_window(config, default_window),
                                  [](int64_t layer) { return (layer + 1) % 6 != 0; })),
      has_bias_(config.find<bool>("attention_bias").value_or(false)),
      values_are_keys_(config.find<bool>("attention_k_eq_v").value_or(false)),
      first_shared_layer_(
          sizes.layers -
          config.find<int64_t>("num_kv_shared_layers", {0, sizes.layers}).value_or(0)) {
  // Only an image's tokens see each other then.
  require_choice(config, "use_bidirectional_attention", {"vision"});
  windows_.back() = 0;
  heads_.fill({sizes.kv_heads, sizes.head_dim});
  if (config.has("per_layer_config")) {
    read_heads_by_layer(config);
  } else if (!config.is_null("per_layer_config")) {
    heads_[0].head_dim = config.find("global_head_dim", head_dim_limits).value_or(512);
    if (values_are_keys_) {
      heads_[0].kv_heads =
          config.find("num_global_key_value_heads", head_limits).value_or(sizes.kv_heads);
    }
  }
  for (const Heads& heads : heads_) {
    if (sizes.query_heads % heads.kv_heads == 0) continue;
    config.refuse(
        "num_attention_heads",
        fmt::format("some layers have {} KV heads, which do not divide them", heads.kv_heads));
  }
  ropes_ =
      read_proportional_ropes(config, heads_[0].head_dim, heads_[1].head_dim, sizes.max_positions);
  if (has_no_keys) first_shared_layer_ = 0;
  for (int64_t layer = first_shared_layer_; layer < sizes.layers && !has_no_keys; ++layer) {
    if (find_kv_layer(layer)) continue;
    config.refuse("num_kv_shared_layers",
                  fmt::format("no layer of the type of layer {} has keys of its own", layer));
  }
}

// transformers saves the global layers' sizes so.
void Gemma4Attention::read_heads_by_layer(const JsonObject& config) {
  const auto changes = config.get<JsonObject>("per_layer_config");
  std::vector<Heads> by_layer(sizes_.layers, heads_[0]);
  for (const auto& [key, own] : changes.members<JsonObject>()) {
    int64_t layer = -1;
    const char* end = std::from_chars(key.data(), key.data() + key.size(), layer).ptr;
    if (end != key.data() + key.size() || !Range{0, sizes_.layers}.contains(layer)) {
      changes.fail(printable(key), "is not the number of a layer");
    }
    for (const std::string& name : own.keys()) {
      if (name == "head_dim" || name == "num_key_value_heads") continue;
      own.fail(printable(name), "is set, but only the heads may differ from layer to layer");
    }
    by_layer[layer] = {own.find("num_key_value_heads", head_limits).value_or(sizes_.kv_heads),
                       own.find("head_dim", head_dim_limits).value_or(sizes_.head_dim)};
  }
  for (int64_t layer = 0; layer < sizes_.layers; ++layer) {
    heads_.at(kind_of(layer)) = by_layer[layer];
  }
  for (int64_t layer = 0; layer < sizes_.layers; ++layer) {
    if (by_layer[layer] == heads_.at(kind_of(layer))) continue;
    config.fail("per_layer_config",
                fmt::format("gives layer {} other heads than a later one of its type", layer));
  }
}

std::optional<int64_t> Gemma4Attention::find_kv_layer(int64_t layer) const {
  for (int64_t earlier = first_shared_layer_ - 1; earlier >= 0; --earlier) {
    if (kind_of(earlier) == kind_of(layer)) return earlier;
  }
  return std::nullopt;
}

AttentionSpec Gemma4Attention::add(LlamaBuilder& build, const std::string& module,
                                   int64_t layer) const {
  ModelSpec& spec = build.spec();
  const auto [kv_heads, head_dim] = heads_.at(kind_of(layer));
  const auto input = [&](const char* name, int64_t heads) {
    return add_linear(spec, module + name, heads * head_dim, sizes_.hidden, has_bias_);
  };
  AttentionSpec attention{.query_heads = sizes_.query_heads,
                          .kv_heads = kv_heads,
                          .head_dim = head_dim,
                          .window = windows_.at(layer),
                          .rope = kind_of(layer),
                          .query = input(".q_proj", sizes_.query_heads),
                          .output = add_linear(spec, module + ".o_proj", sizes_.hidden,
                                               sizes_.query_heads * head_dim, has_bias_),
                          .query_norm = build.norm(module + ".q_norm", head_dim)};
  if (layer >= first_shared_layer_) {
    attention.kv_layer = find_kv_layer(layer);
    for (const char* name : {".k_proj", ".v_proj", ".k_norm"}) {
      spec.unused_modules.push_back(module + name);
    }
    return attention;
  }
  attention.key = input(".k_proj", kv_heads);
  attention.values_are_keys = values_are_keys_ && attention.window == 0;
  if (!attention.values_are_keys) attention.value = input(".v_proj", kv_heads);
  attention.key_norm = build.norm(module + ".k_norm", head_dim);
  attention.value_norm = {
      .kind = NormKind::rms, .epsilon = attention.key_norm.epsilon, .plain_width = head_dim};
  return attention;
}

LayerSpec add_gemma4_block(LlamaBuilder& build, const std::string& module,
                           const AttentionSpec& mixer, const DenseMlpSpec& mlp) {
  return {.mixer_norm = build.norm(module + ".input_layernorm"),
          .mixer = mixer,
          .mixer_output_norm = build.norm(module + ".post_attention_layernorm"),
          .mlp_norm = build.norm(module + ".pre_feedforward_layernorm"),
          .mlp = mlp,
          .mlp_output_norm = build.norm(module + ".post_feedforward_layernorm"),
          .residual_scale = add_parameter(build.spec(), {.name = module + ".layer_scalar",
                                                         .rows = 1,
                                                         .is_vector = true,
                                                         .is_gain = true,
                                                         .is_fixed = true})};
}

}  // namespace shardlm
