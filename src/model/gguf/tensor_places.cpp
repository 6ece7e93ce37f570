#include "model/gguf/tensor_places.h"

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <optional>
#include <variant>

#include "formats/gguf/config.h"

namespace shardlm {
namespace {

class GgufPlacer {
 public:
  GgufPlacer(const ModelSpec& spec, const std::function<bool(std::string_view)>& has_tensor)
      : spec_(spec), architecture_(gguf::architecture_of(spec.family)), has_tensor_(has_tensor) {}

  std::map<std::string, GgufPlace, std::less<>> place_all() {
    put(spec_.head, "output.weight");
    put(spec_.embedding, "token_embd.weight");
    put(spec_.position_embedding, "position_embd.weight");
    put(spec_.final_norm, "output_norm");
    put(spec_.final_mix, "output_hc");
    if (const auto& inputs = spec_.layer_inputs) {
      put(inputs->table, "per_layer_token_embd.weight");
      put(inputs->projection, "per_layer_model_proj");
      put(inputs->norm, "per_layer_proj_norm");
    }
    for (size_t layer = 0; layer < spec_.layers.size(); ++layer) {
      put_block(spec_.layers[layer], layer);
    }
    if (const auto& head = spec_.prediction_head) {
      put_block(head->block, spec_.layers.size());
      put(head->embedding_norm, "nextn.enorm");
      put(head->hidden_norm, "nextn.hnorm");
      put(head->join, "nextn.eh_proj");
      put(head->final_norm, "nextn.shared_head_norm");
    }
    return std::move(places_);
  }

 private:
  GgufPlace& at(ParameterId id) { return places_[spec_.parameters.at(id).name]; }

  void put(std::optional<ParameterId> id, const std::string& name, Interleaving order = {}) {
    if (!id) return;
    const Parameter& parameter = spec_.parameters.at(*id);
    at(*id) = {.tensor = block_ + name,
               .rows = parameter.fused_rows > 0 ? parameter.fused_rows : parameter.rows,
               .row_order = order};
  }

  void put(const ProjectionSpec& projection, const std::string& module, Interleaving order = {}) {
    put(projection.weight, module + ".weight", order);
    put(projection.bias, module + ".bias", order);
  }

  void put(const NormSpec& norm, const std::string& module) {
    put(norm.weight, module + ".weight");
    put(norm.bias, module + ".bias");
  }

  void put(const std::optional<StreamMixSpec>& mix, const std::string& module) {
    if (!mix) return;
    put(mix->norm, module + "_norm");
    put(mix->down, module + "_down");
    put(mix->up, module + "_up");
    if (!mix->shares) return;
    put(*mix->shares, module + "_inject");
    fuse({mix->down.weight, mix->shares->weight}, module + "_down_inject.weight");
  }

  void put_indexer(const IndexerSpec& indexer) {
    put(indexer.projection, "indexer.q_proj");
    at(indexer.projection.weight).rows -= indexer.head_dim;
    at(indexer.projection.weight).rest = block_ + "indexer.k_proj.weight";
    put(indexer.query_norm, "indexer.q_norm");
    put(indexer.key_norm, "indexer.k_norm");
  }

  void put_ngrams(const NgramSpec& ngrams) {
    put(ngrams.key, "ple_key");
    put(ngrams.value, "ple_value");
    put(ngrams.key_norm, "ple_norm_key");
    put(ngrams.query_norm, "ple_norm_query");
    put(ngrams.convolution_norm, "ple_norm_conv");
    put(ngrams.filters, "ple_conv1d.weight");
  }

  // If the file has them in one tensor, one below another.
  void fuse(std::initializer_list<std::optional<ParameterId>> parts, const std::string& name) {
    if (!*parts.begin() || !has_tensor_(block_ + name)) return;
    int64_t rows = 0;
    for (const std::optional<ParameterId>& part : parts) {
      at(part.value()).first_row = rows;
      rows += at(part.value()).rows;
    }
    for (const std::optional<ParameterId>& part : parts) {
      at(part.value()).tensor = block_ + name;
      at(part.value()).rows = rows;
    }
  }

  void put_block(const LayerSpec& layer, size_t index) {
    block_ = fmt::format("blk.{}.", index);
    put(layer.mixer_streams, "hc_attn");
    put(layer.mlp_streams, "hc_ffn");
    if (layer.ngrams) put_ngrams(*layer.ngrams);
    put(layer.mixer_norm, "attn_norm");
    put(layer.mixer_output_norm, "post_attention_norm");
    const bool is_hybrid = architecture_.starts_with("qwen35") || architecture_ == "qwen3next";
    put(layer.mlp_norm,
        is_hybrid || architecture_ == "gpt-oss" ? "post_attention_norm" : "ffn_norm");
    put(layer.mlp_output_norm, "post_ffw_norm");
    std::visit([&](const auto& mixer) { put_layer(mixer); }, layer.mixer);
    std::visit([&](const auto& mlp) { put_layer(mlp); }, layer.mlp);
    if (const auto& input = layer.input_gate) {
      put(input->gate, "inp_gate");
      put(input->output, "proj");
      put(input->output_norm, "post_norm");
    }
    put(layer.residual_scale, "layer_output_scale.weight");
  }

  void put_layer(const AttentionSpec& attention) {
    put(attention.output, "attn_output");
    put(attention.sinks, "attn_sinks.weight");
    if (attention.indexer) put_indexer(*attention.indexer);
    if (spec_.parameters.at(attention.query.weight).fused_rows > 0) {
      return put(attention.query, "attn_qkv");
    }
    // For these, llama.cpp turns neighbours where transformers turns the two halves of a head.
    constexpr auto like_llama =
        std::to_array<std::string_view>({"granite", "llama", "mistral3", "smollm3"});
    const Interleaving pairs = std::ranges::count(like_llama, architecture_) > 0
                                   ? Interleaving{2, attention.head_dim / 2}
                                   : Interleaving{};
    put(attention.query, "attn_q", pairs);
    put(attention.query_norm, "attn_q_norm");
    if (attention.kv_layer) {
      // The unused keys and values may be joined to the queries.
      if (!has_tensor_(block_ + "attn_qkv.weight")) return;
      put(attention.query, "attn_qkv");
      at(attention.query.weight).rows += 2 * attention.kv_heads * attention.head_dim;
      return;
    }
    put(attention.key, "attn_k", pairs);
    put(attention.key_norm, "attn_k_norm");
    if (attention.values_are_keys) return;
    put(attention.value, "attn_v");
    fuse({attention.query.weight, attention.key.weight, attention.value.weight}, "attn_qkv.weight");
    fuse({attention.query.bias, attention.key.bias, attention.value.bias}, "attn_qkv.bias");
  }

  // llama.cpp has every key head's first value head, then every second one, and so on. Only for
  // Qwen3-Next does it keep their order, and each key head's strengths beside its steps.
  void put_layer(const DeltaNetSpec& net) {
    const bool is_next = net.is_fused_by_key_head || has_tensor_(block_ + "ssm_ba.weight");
    const int64_t group_size = net.value_heads / net.key_heads;
    const auto heads = [&](int64_t width, int64_t first = 0) {
      return is_next ? Interleaving{} : Interleaving{net.key_heads, group_size, width, first};
    };
    const Interleaving channels = heads(net.value_dim, 2 * net.key_heads * net.key_dim);
    put(net.qkv, "attn_qkv", channels);
    put(net.filters, "ssm_conv1d.weight", channels);
    put(net.gate, "attn_gate", heads(net.value_dim));
    put(net.strength, "ssm_beta", heads(1));
    put(net.step, "ssm_alpha", heads(1));
    put(net.step_biases, "ssm_dt.bias", heads(1));
    put(net.log_rates, "ssm_a", heads(1));
    at(net.log_rates).is_negated_exponential = true;
    put(net.norm, "ssm_norm");
    put(net.output, "ssm_out");
    at(net.output.weight).column_order = heads(net.value_dim);
    fuse({net.qkv.weight, net.gate.weight}, "attn_qkv_gate.weight");
    fuse({net.strength.weight, net.step.weight}, "ssm_beta_alpha.weight");
    if (net.is_fused_by_key_head) {
      put(net.qkv, "ssm_in");
      put(net.strength, "ssm_ba");
    } else if (is_next) {
      const GgufPlace controls{.tensor = block_ + "ssm_ba.weight",
                               .rows = 2 * net.value_heads,
                               .row_order = {2, net.key_heads, group_size}};
      at(net.strength.weight) = at(net.step.weight) = controls;
      at(net.step.weight).first_row = group_size;
    }
  }

  void put_layer(const DenseMlpSpec& mlp, const std::string& suffix = "") {
    // A gate that is fused with the values has their name, and so takes their place.
    if (mlp.gate) put(*mlp.gate, "ffn_gate" + suffix);
    put(mlp.up, "ffn_up" + suffix);
    put(mlp.down, "ffn_down" + suffix);
  }

  void put_layer(const MlpAndExpertsSpec& both) {
    put_layer(both.dense);
    put(both.dense_output_norm, "post_ffw_norm_1");
    put(both.experts_norm, "pre_ffw_norm_2");
    put_layer(both.experts);
    put(both.experts_output_norm, "post_ffw_norm_2");
  }

  void put_layer(const ExpertsSpec& experts) {
    put(experts.router, "ffn_gate_inp");
    put(experts.router_norm.weight, "ffn_gate_inp.scale");
    const std::string ollamas_name = "ffn_gate_inp.per_expert_scale";
    put(experts.expert_scales,
        has_tensor_(block_ + ollamas_name) ? ollamas_name : "ffn_down_exps.scale");
    for (int64_t index = 0; index < std::ssize(experts.routed); ++index) {
      const DenseMlpSpec& expert = experts.routed[index];
      put_layer(expert, "_exps");
      fuse({expert.gate.value().weight, expert.up.weight}, "ffn_gate_up_exps.weight");
      for (const ProjectionSpec& part : {expert.gate.value(), expert.up, expert.down}) {
        for (const ParameterId id : {part.weight, part.bias.value_or(part.weight)}) {
          at(id).expert = index;
          at(id).experts = std::ssize(experts.routed);
        }
      }
    }
    if (experts.shared) {
      put(experts.shared->score, "ffn_gate_inp_shexp");
      put_layer(experts.shared->mlp, "_shexp");
    }
  }

  const ModelSpec& spec_;
  std::string_view architecture_;
  const std::function<bool(std::string_view)>& has_tensor_;
  std::string block_;
  std::map<std::string, GgufPlace, std::less<>> places_;
};

}  // namespace

std::vector<int64_t> GgufPlace::shape(const Parameter& parameter) const {
  if (parameter.is_vector && experts > 0) return {experts, rows};
  if (parameter.is_vector) return {rows};
  if (experts > 0) return {experts, rows, parameter.columns};
  return {rows, parameter.columns};
}

std::map<std::string, GgufPlace, std::less<>> find_gguf_places(
    const ModelSpec& spec, const std::function<bool(std::string_view name)>& has_tensor) {
  return GgufPlacer(spec, has_tensor).place_all();
}

std::set<std::string> unused_gguf_tensors(const ModelSpec& spec) {
  std::set<std::string> names;
  for (size_t layer = 0; layer < spec.layers.size(); ++layer) {
    const auto* attention = std::get_if<AttentionSpec>(&spec.layers[layer].mixer);
    if (attention == nullptr || !attention->kv_layer) continue;
    for (const std::string_view module : {"attn_k", "attn_v", "attn_k_norm"}) {
      names.insert(fmt::format("blk.{}.{}.weight", layer, module));
    }
  }
  return names;
}

}  // namespace shardlm
