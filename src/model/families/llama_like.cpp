#include "model/families/llama_like.h"

#include <fmt/format.h>
#include <cmath>
#include <string>
#include <utility>

#include "model/families/builder.h"
#include "model/families/rope.h"

namespace shardlm {
namespace {

double read_epsilon(const JsonObject& config) {
  return config.find("rms_norm_eps", epsilon_limits).value_or(1e-6);
}

// Inference has no use for it, so a value that names no row is not an error.
std::optional<int64_t> read_padding_id(const JsonObject& config, int64_t vocabulary) {
  if (config.is_list("pad_token_id")) return std::nullopt;
  const auto id = config.find<int64_t>("pad_token_id");
  if (!id || !Range{-vocabulary, vocabulary}.contains(*id)) return std::nullopt;
  return (*id + vocabulary) % vocabulary;
}

AttentionSpec add_attention(ModelSpec& spec, const JsonObject& config, const LlamaSizes& sizes,
                            const LlamaOptions& options, size_t layer) {
  const std::string module = fmt::format("model.layers.{}.self_attn", layer);
  const int64_t query_width = sizes.query_heads * sizes.head_dim;
  const int64_t kv_width = sizes.kv_heads * sizes.head_dim;
  AttentionSpec attention{
      .query_heads = sizes.query_heads,
      .kv_heads = sizes.kv_heads,
      .head_dim = sizes.head_dim,
      .scale = static_cast<float>(1 / std::sqrt(static_cast<double>(sizes.head_dim))),
      .window = options.windows.empty() ? 0 : options.windows.at(layer),
      .rope = 0,
      .query = add_linear(spec, module + ".q_proj", query_width, sizes.hidden, options.qkv_bias),
      .key = add_linear(spec, module + ".k_proj", kv_width, sizes.hidden, options.qkv_bias),
      .value = add_linear(spec, module + ".v_proj", kv_width, sizes.hidden, options.qkv_bias),
      .output =
          add_linear(spec, module + ".o_proj", sizes.hidden, query_width, options.output_bias),
  };
  if (options.head_norms) {
    const double epsilon = read_epsilon(config);
    attention.query_norm =
        add_norm(spec, module + ".q_norm", NormKind::rms, epsilon, sizes.head_dim);
    attention.key_norm = add_norm(spec, module + ".k_norm", NormKind::rms, epsilon, sizes.head_dim);
  }
  return attention;
}

DenseMlpSpec add_mlp(ModelSpec& spec, const JsonObject& config, const std::string& module,
                     int64_t width, bool has_bias) {
  return {
      .activation = read_activation(config, "hidden_act", Activation::silu),
      .gate = add_linear(spec, module + ".gate_proj", width, spec.hidden, has_bias),
      .up = add_linear(spec, module + ".up_proj", width, spec.hidden, has_bias),
      .down = add_linear(spec, module + ".down_proj", spec.hidden, width, has_bias),
  };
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

int64_t read_sliding_window(const JsonObject& config) {
  if (config.is_null("sliding_window")) return 0;
  return config.find("sliding_window", position_limits).value_or(4096);
}

std::vector<int64_t> read_layer_windows(const JsonObject& config, int64_t layers, int64_t window,
                                        int64_t first_sliding_layer) {
  std::vector<int64_t> windows;
  if (!config.has("layer_types")) {
    for (int64_t layer = 0; layer < layers; ++layer) {
      windows.push_back(layer >= first_sliding_layer ? window : 0);
    }
    return windows;
  }

  const auto types = config.get<std::vector<std::string>>("layer_types");
  if (std::ssize(types) != layers) {
    config.fail("layer_types",
                fmt::format("has {} entries, but num_hidden_layers is {}", types.size(), layers));
  }
  for (const std::string& type : types) {
    const bool slides = type == "sliding_attention";
    if (!slides && type != "full_attention") {
      config.fail("layer_types",
                  fmt::format("has \"{}\", but only full_attention and sliding_attention are "
                              "supported",
                              printable(type)));
    }
    if (slides && window == 0) {
      config.fail("layer_types", "has sliding_attention, but no sliding_window is in use");
    }
    windows.push_back(slides ? window : 0);
  }
  return windows;
}

ModelSpec build_llama_like(const JsonObject& config, const LlamaSizes& sizes,
                           const LlamaOptions& options) {
  ScaledRope scaled = read_rope(config, sizes.head_dim, sizes.max_positions);
  ModelSpec spec{.vocabulary = sizes.vocabulary, .hidden = sizes.hidden, .context = scaled.context};
  spec.ropes.push_back(std::move(scaled.rope));
  const auto norm = [&](const std::string& module) {
    return add_norm(spec, module, NormKind::rms, read_epsilon(config), spec.hidden);
  };

  spec.embedding = add_matrix(spec, "model.embed_tokens", spec.vocabulary, spec.hidden);
  spec.padding_id = read_padding_id(config, spec.vocabulary);
  for (size_t layer = 0; std::cmp_less(layer, sizes.layers); ++layer) {
    const std::string module = fmt::format("model.layers.{}", layer);
    spec.layers.push_back({
        .mixer_norm = norm(module + ".input_layernorm"),
        .mixer = add_attention(spec, config, sizes, options, layer),
        .mlp_norm = norm(module + ".post_attention_layernorm"),
        .mlp = add_mlp(spec, config, module + ".mlp", sizes.mlp_width, options.mlp_bias),
    });
  }
  spec.final_norm = norm("model.norm");
  spec.head = add_head(spec, config.find<bool>("tie_word_embeddings").value_or(false));
  return spec;
}

}  // namespace shardlm
