#include "model/families/llama_like.h"

#include <fmt/format.h>
#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "model/families/builder.h"
#include "model/families/rope.h"

namespace shardlm {
namespace {

// Inference has no use for it, so a value that names no row is not an error.
std::optional<int64_t> read_padding_id(const JsonObject& config, int64_t vocabulary,
                                       std::optional<int64_t> if_absent) {
  constexpr std::string_view key = "pad_token_id";
  if (config.is_list(key) || config.is_null(key)) return std::nullopt;
  const auto id = config.has(key) ? config.find<int64_t>(key) : if_absent;
  if (!id || !Range{-vocabulary, vocabulary}.contains(*id)) return std::nullopt;
  return (*id + vocabulary) % vocabulary;
}

}  // namespace

LlamaSizes read_llama_sizes(const JsonObject& config, const LlamaSizes& defaults) {
  LlamaSizes sizes{
      .vocabulary = config.find("vocab_size", vocabulary_limits).value_or(defaults.vocabulary),
      .hidden = config.find("hidden_size", hidden_limits).value_or(defaults.hidden),
      .mlp_width = config.find("intermediate_size", mlp_width_limits).value_or(defaults.mlp_width),
      .layers = config.find("num_hidden_layers", layer_limits).value_or(defaults.layers),
      .query_heads = config.find("num_attention_heads", head_limits).value_or(defaults.query_heads),
      .kv_heads = config.find("num_key_value_heads", head_limits).value_or(defaults.kv_heads),
      .head_dim = config.find<int64_t>("head_dim", {1, max_head_dim}).value_or(defaults.head_dim),
      .max_positions =
          config.find("max_position_embeddings", position_limits).value_or(defaults.max_positions),
  };
  if (sizes.kv_heads == 0 || config.is_null("num_key_value_heads")) {
    sizes.kv_heads = sizes.query_heads;
  }
  if (sizes.query_heads % sizes.kv_heads != 0) {
    config.refuse("num_key_value_heads", fmt::format("{} KV heads do not divide {} query heads",
                                                     sizes.kv_heads, sizes.query_heads));
  }
  if (sizes.head_dim == 0) {
    sizes.head_dim =
        head_dim_from_hidden(config, "num_attention_heads", sizes.hidden, sizes.query_heads);
  }
  return sizes;
}

int64_t read_sliding_window(const JsonObject& config, int64_t if_absent) {
  if (config.is_null("sliding_window")) return 0;
  return config.find("sliding_window", position_limits).value_or(if_absent);
}

std::vector<bool> read_layer_types(const JsonObject& config, int64_t layers, std::string_view type,
                                   bool (*is_full)(std::string_view)) {
  const auto names = config.get<std::vector<std::string>>("layer_types");
  if (std::ssize(names) != layers) {
    config.fail("layer_types",
                fmt::format("has {} entries, but num_hidden_layers is {}", names.size(), layers));
  }
  std::vector<bool> matches;
  for (const std::string& name : names) {
    if (name != type && name != "full_attention" && (is_full == nullptr || !is_full(name))) {
      config.fail("layer_types",
                  fmt::format("has \"{}\", but only full_attention and {} are supported",
                              printable(name), type));
    }
    matches.push_back(name == type);
  }
  return matches;
}

std::vector<int64_t> read_layer_windows(const JsonObject& config, int64_t layers, int64_t window,
                                        int64_t first_sliding_layer) {
  return read_layer_windows(config, layers, window,
                            [&](int64_t layer) { return layer >= first_sliding_layer; });
}

std::vector<int64_t> read_layer_windows(const JsonObject& config, int64_t layers, int64_t window,
                                        const std::function<bool(int64_t)>& slides) {
  std::vector<int64_t> windows;
  if (!config.has("layer_types")) {
    for (int64_t layer = 0; layer < layers; ++layer) {
      windows.push_back(slides(layer) ? window : 0);
    }
    return windows;
  }

  for (const bool is_marked : read_layer_types(config, layers, "sliding_attention")) {
    if (is_marked && window == 0) {
      config.fail("layer_types", "has sliding_attention, but no sliding_window is in use");
    }
    windows.push_back(is_marked ? window : 0);
  }
  return windows;
}

LlamaBuilder::LlamaBuilder(const JsonObject& config, const LlamaSizes& sizes, LlamaOptions options,
                           std::vector<ConfiguredRope> ropes)
    : config_(config),
      sizes_(sizes),
      options_(std::move(options)),
      spec_{.vocabulary = sizes.vocabulary, .hidden = sizes.hidden} {
  spec_.long_rope = ropes.front().longer;
  for (ScaledRope& scaled : ropes) {
    spec_.context = std::max(spec_.context, scaled.context);
    spec_.ropes.push_back(std::move(scaled.rope));
  }
  spec_.embedding = add_matrix(spec_, "model.embed_tokens", spec_.vocabulary, spec_.hidden);
  spec_.padding_id = read_padding_id(config, spec_.vocabulary, options_.padding_id);
}

NormSpec LlamaBuilder::norm(const std::string& module, int64_t width) {
  const double epsilon = config_.find("rms_norm_eps", epsilon_limits).value_or(options_.epsilon);
  const NormSpec norm = add_norm(spec_, module, NormKind::rms, epsilon, width);
  spec_.parameters.at(norm.weight.value()).offset = options_.norm_offset;
  return norm;
}

AttentionSpec LlamaBuilder::attention(const std::string& module, int64_t layer) {
  const int64_t width = sizes_.query_heads * sizes_.head_dim;
  const int64_t kv_width = sizes_.kv_heads * sizes_.head_dim;
  const auto input = [&](const char* name, int64_t outputs) {
    return add_linear(spec_, module + name, outputs, sizes_.hidden, options_.qkv_bias);
  };
  AttentionSpec attention{
      .query_heads = sizes_.query_heads,
      .kv_heads = sizes_.kv_heads,
      .head_dim = sizes_.head_dim,
      .scale = static_cast<float>(1 / std::sqrt(static_cast<double>(sizes_.head_dim))),
      .window = options_.windows.empty() ? 0 : options_.windows.at(layer),
      .rope = 0,
      .query = input(".q_proj", options_.gated_attention ? 2 * width : width),
      .key = input(".k_proj", kv_width),
      .value = input(".v_proj", kv_width),
      .output = add_linear(spec_, module + ".o_proj", sizes_.hidden, width, options_.output_bias),
      .gated = options_.gated_attention,
  };
  if (options_.head_norms) {
    attention.query_norm = norm(module + ".q_norm", sizes_.head_dim);
    attention.key_norm = norm(module + ".k_norm", sizes_.head_dim);
  }
  return attention;
}

DenseMlpSpec LlamaBuilder::mlp(const std::string& module, int64_t width, Activation activation) {
  return {
      .activation = activation,
      .gate = add_linear(spec_, module + ".gate_proj", width, spec_.hidden, options_.mlp_bias),
      .up = add_linear(spec_, module + ".up_proj", width, spec_.hidden, options_.mlp_bias),
      .down = add_linear(spec_, module + ".down_proj", spec_.hidden, width, options_.mlp_bias),
  };
}

DenseMlpSpec LlamaBuilder::mlp(const std::string& module) {
  return mlp(module, sizes_.mlp_width, read_activation(config_, "hidden_act", Activation::silu));
}

LayerSpec LlamaBuilder::block(const std::string& module, int64_t layer,
                              const std::function<ExpertsSpec()>& make_experts) {
  LayerSpec made{.mixer_norm = norm(module + ".input_layernorm"),
                 .mixer = attention(module + ".self_attn", layer),
                 .mlp_norm = norm(module + ".post_attention_layernorm")};
  if (make_experts) {
    made.mlp = make_experts();
  } else {
    made.mlp = mlp(module + ".mlp");
  }
  return made;
}

ModelSpec LlamaBuilder::finish(
    const std::function<LayerSpec(const std::string&, int64_t)>& make_layer) {
  for (int64_t layer = 0; layer < sizes_.layers; ++layer) {
    spec_.layers.push_back(make_layer(fmt::format("model.layers.{}", layer), layer));
  }
  if (!spec_.final_mix) spec_.final_norm = norm("model.norm");
  spec_.head =
      add_head(spec_, config_.find<bool>("tie_word_embeddings").value_or(options_.ties_head));
  return std::move(spec_);
}

ModelSpec build_llama_like(const JsonObject& config, const LlamaSizes& sizes,
                           const LlamaOptions& options) {
  LlamaBuilder build(config, sizes, options,
                     {read_rope(config, sizes.head_dim, sizes.max_positions)});
  return build.finish(
      [&](const std::string& module, int64_t layer) { return build.block(module, layer); });
}

}  // namespace shardlm
