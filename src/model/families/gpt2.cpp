// GPT-2: learned positions, layer norms, and one fused matrix for queries, keys and values.
#include <fmt/format.h>
#include <cmath>

#include "model/families/builder.h"
#include "model/families/families.h"
#include "model/families/unsupported.h"

namespace shardlm {
namespace {

// transformers also takes its usual names for GPT-2's sizes, and lets them win.
std::string_view size_key(const JsonObject& config, std::string_view own, std::string_view usual) {
  return config.has(usual) ? usual : own;
}

// GPT-2's Conv1D is a linear layer with a bias, stored transposed. This is one of its `parts`.
ProjectionSpec add_conv(ModelSpec& spec, const std::string& module, int64_t outputs, int64_t inputs,
                        int part = 0, int parts = 1) {
  Parameter weight{.name = module + ".weight", .rows = outputs, .columns = inputs};
  weight.transposed = true;
  Parameter bias{.name = module + ".bias", .rows = outputs, .is_vector = true};
  if (parts > 1) {
    weight.first_row = bias.first_row = part * outputs;
    weight.fused_rows = bias.fused_rows = parts * outputs;
  }
  return {.weight = add_parameter(spec, weight), .bias = add_parameter(spec, bias)};
}

AttentionSpec add_attention(ModelSpec& spec, const JsonObject& config, const std::string& module,
                            int64_t layer) {
  const int64_t hidden = spec.hidden;
  const std::string_view heads_key = size_key(config, "n_head", "num_attention_heads");
  const int64_t heads = config.find(heads_key, head_limits).value_or(12);
  const int64_t head_dim = head_dim_from_hidden(config, heads_key, hidden, heads);
  double scale = 1;
  if (config.find<bool>("scale_attn_weights").value_or(true)) {
    scale /= std::sqrt(static_cast<double>(head_dim));
  }
  if (config.find<bool>("scale_attn_by_inverse_layer_idx").value_or(false)) {
    scale /= static_cast<double>(layer + 1);
  }
  return {
      .query_heads = heads,
      .kv_heads = heads,
      .head_dim = head_dim,
      .scale = static_cast<float>(scale),
      .query = add_conv(spec, module + ".c_attn", hidden, hidden, 0, 3),
      .key = add_conv(spec, module + ".c_attn", hidden, hidden, 1, 3),
      .value = add_conv(spec, module + ".c_attn", hidden, hidden, 2, 3),
      .output = add_conv(spec, module + ".c_proj", hidden, hidden),
  };
}

DenseMlpSpec add_mlp(ModelSpec& spec, const JsonObject& config, const std::string& module) {
  const int64_t width = config.find("n_inner", mlp_width_limits).value_or(4 * spec.hidden);
  return {
      .activation = read_activation(config, "activation_function", Activation::gelu_tanh),
      .up = add_conv(spec, module + ".c_fc", width, spec.hidden),
      .down = add_conv(spec, module + ".c_proj", spec.hidden, width),
  };
}

}  // namespace

ModelSpec read_gpt2(const JsonObject& config) {
  const auto size = [&](std::string_view own, std::string_view usual, Limits<int64_t> limits) {
    return config.find(size_key(config, own, usual), limits);
  };
  ModelSpec spec;
  spec.vocabulary = config.find("vocab_size", vocabulary_limits).value_or(50257);
  spec.hidden = size("n_embd", "hidden_size", hidden_limits).value_or(768);
  spec.context = size("n_positions", "max_position_embeddings", position_limits).value_or(1024);
  refuse_sliding_window(config, spec.context);
  const int64_t layers = size("n_layer", "num_hidden_layers", layer_limits).value_or(12);
  const double epsilon = config.find("layer_norm_epsilon", epsilon_limits).value_or(1e-5);
  const auto norm = [&](const std::string& module) {
    return add_norm(spec, module, NormKind::layer, epsilon, spec.hidden);
  };

  spec.embedding = add_matrix(spec, "transformer.wte", spec.vocabulary, spec.hidden);
  spec.position_embedding = add_matrix(spec, "transformer.wpe", spec.context, spec.hidden);
  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::string module = fmt::format("transformer.h.{}", layer);
    LayerSpec& block = spec.layers.emplace_back();
    block.mixer_norm = norm(module + ".ln_1");
    block.mixer = add_attention(spec, config, module + ".attn", layer);
    block.mlp_norm = norm(module + ".ln_2");
    block.mlp = add_mlp(spec, config, module + ".mlp");
  }
  spec.final_norm = norm("transformer.ln_f");
  spec.head = add_head(spec, config.find<bool>("tie_word_embeddings").value_or(true));
  return spec;
}

}  // namespace shardlm
