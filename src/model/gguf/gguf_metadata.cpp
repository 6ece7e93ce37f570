#include "model/gguf/gguf_metadata.h"

#include <algorithm>
#include <cmath>
#include <variant>

#include "formats/gguf/config.h"
#include "model/gguf/gguf_ngrams.h"

namespace shardlm {
namespace {

// Null if no layer has that kind in that place.
template <class Kind, class Member>
const Kind* first_of(const ModelSpec& spec, Member LayerSpec::* member) {
  for (const LayerSpec& layer : spec.layers) {
    if (const auto* found = std::get_if<Kind>(&(layer.*member))) return found;
  }
  return nullptr;
}

int64_t window_of(const LayerSpec& layer) {
  const auto* attention = std::get_if<AttentionSpec>(&layer.mixer);
  return attention == nullptr ? 0 : attention->window;
}

const AttentionSpec& attention_of(const LayerSpec& layer) {
  return std::get<AttentionSpec>(layer.mixer);
}

bool has_local_layers(std::string_view architecture) {
  return architecture == "gpt-oss" || architecture.starts_with("gemma") || architecture == "olmo2";
}

class ArchitectureWriter {
 public:
  ArchitectureWriter(const ModelSpec& spec, gguf::HeaderWriter& header)
      : spec_(spec), name_(gguf::architecture_of(spec.family)), header_(header) {}

  void write() {
    header_.add_text("general.architecture", name_);
    add_size("block_count", std::ssize(spec_.layers));
    add_size("context_length", gguf_context(spec_));
    add_size("embedding_length", spec_.hidden);
    add_size("vocab_size", spec_.vocabulary);
    const NormSpec& norm = spec_.final_mix ? spec_.final_mix->norm : spec_.final_norm;
    header_.add_f32(own(norm.kind == NormKind::rms ? "attention.layer_norm_rms_epsilon"
                                                   : "attention.layer_norm_epsilon"),
                    norm.epsilon);
    const auto* attention = first_of<AttentionSpec>(spec_, &LayerSpec::mixer);
    if (attention == nullptr)
      throw InputError("a GGUF file cannot describe a model with no attention");
    add_size("attention.head_count", attention->query_heads);
    if (name_ == "gemma4") return write_gemma4();
    add_size("attention.head_count_kv", attention->kv_heads);
    add_size("attention.key_length", attention->head_dim);
    add_size("attention.value_length", attention->head_dim);
    if (const auto* mlp = first_of<DenseMlpSpec>(spec_, &LayerSpec::mlp)) {
      add_size("feed_forward_length", width_of(*mlp));
    }
    if (const auto* experts = first_of<ExpertsSpec>(spec_, &LayerSpec::mlp))
      write_experts(*experts);
    if (const auto* net = first_of<DeltaNetSpec>(spec_, &LayerSpec::mixer)) write_delta_net(*net);
    if (!spec_.ropes.empty()) write_rope(spec_.ropes.front());
    if (has_local_layers(name_)) write_local_layers();
    if (name_ == "gpt-oss") write_gpt_oss(*attention);
    if (name_ == "granite") write_factors(*attention);
    if (name_ == "mistral3") write_query_growth(attention->growth);
    if (name_ == "phi3") write_long_rope(*attention);
    if (name_ == "qwen4exp") write_qwen4(*attention);
    refuse_other_shapes(*attention);
  }

 private:
  std::string own(std::string_view key) const { return fmt::format("{}.{}", name_, key); }
  void add_size(std::string_view key, int64_t value) { header_.add_u32(own(key), value); }
  int64_t width_of(const DenseMlpSpec& mlp) const {
    return spec_.parameters.at(mlp.up.weight).rows;
  }

  void write_experts(const ExpertsSpec& experts) {
    if (first_of<DenseMlpSpec>(spec_, &LayerSpec::mlp) != nullptr) {
      throw InputError(
          "a GGUF file cannot describe this model, in which only some layers have experts");
    }
    add_size("feed_forward_length",
             (name_ == "llama" ? 1 : experts.chosen) * width_of(experts.routed.front()));
    write_expert_sizes(experts);
  }

  void write_expert_sizes(const ExpertsSpec& experts) {
    add_size("expert_count", std::ssize(experts.routed));
    add_size("expert_used_count", experts.chosen);
    add_size("expert_feed_forward_length", width_of(experts.routed.front()));
    if (experts.shared)
      add_size("expert_shared_feed_forward_length", width_of(experts.shared->mlp));
  }

  // Older versions of llama.cpp know only layers that differ at an interval.
  template <class IsUsual>
  void write_layer_kinds(std::string_view interval_key, std::string_view list_key,
                         const IsUsual& is_usual) {
    std::vector<uint8_t> flags(spec_.layers.size());
    std::ranges::transform(spec_.layers, flags.begin(), is_usual);
    const int64_t interval = std::ranges::find(flags, 0) - flags.begin() + 1;
    for (int64_t layer = 0; layer < std::ssize(flags); ++layer) {
      if ((flags[layer] == 0) != ((layer + 1) % interval == 0))
        return header_.add_flags(own(list_key), flags);
    }
    add_size(interval_key, interval);
  }

  void write_delta_net(const DeltaNetSpec& net) {
    add_size("ssm.conv_kernel", spec_.parameters.at(net.filters).columns);
    add_size("ssm.state_size", net.key_dim);
    add_size("ssm.group_count", net.key_heads);
    add_size("ssm.time_step_rank", net.value_heads);
    add_size("ssm.inner_size", net.value_heads * net.value_dim);
    write_layer_kinds(
        "full_attention_interval", "attention.recurrent_layers",
        [](const LayerSpec& layer) { return std::holds_alternative<DeltaNetSpec>(layer.mixer); });
  }

  void write_rope(const RopeSpec& rope) {
    const auto pairs = static_cast<int32_t>(rope.frequencies.size());
    add_size("rope.dimension_count", 2 * int64_t{pairs});
    header_.add_f32(own("rope.freq_base"), rope.theta);
    if (name_.starts_with("qwen35") || name_ == "qwen4exp") {
      // Time, height and width take the pairs in turn. For text, all three are the position.
      const std::array sections{(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0};
      header_.add_list(own("rope.dimension_sections"), sections);
    }
    if (rope.factor == 1) return;
    header_.add_text(own("rope.scaling.type"), rope.yarn_context > 0 ? "yarn" : "linear");
    header_.add_f32(own("rope.scaling.factor"), rope.factor);
    if (rope.yarn_context > 0) add_size("rope.scaling.original_context_length", rope.yarn_context);
  }

  void write_local_layers() {
    const int64_t window = window_of(std::ranges::max(spec_.layers, {}, window_of));
    if (window == 0) return;
    add_size("attention.sliding_window", window);
    if (name_ == "gemma3") header_.add_f32(own("rope.freq_base_swa"), spec_.ropes.at(1).theta);
    constexpr std::string_view key = "attention.sliding_window_pattern";
    write_layer_kinds(key, key, [](const LayerSpec& layer) { return window_of(layer) > 0; });
  }

  // One number if the layers agree, and otherwise a list.
  template <class SizeOf>
  void add_size_by_layer(std::string_view key, const SizeOf& size_of_layer) {
    std::vector<int32_t> sizes;
    sizes.reserve(spec_.layers.size());
    for (const LayerSpec& layer : spec_.layers) {
      sizes.push_back(static_cast<int32_t>(size_of_layer(layer)));
    }
    if (std::ranges::count(sizes, sizes[0]) == std::ssize(sizes)) return add_size(key, sizes[0]);
    header_.add_list(own(key), sizes);
  }

  void write_gemma4() {
    const LayerSpec& local = *std::ranges::max_element(spec_.layers, {}, window_of);
    if (window_of(local) == 0) {
      throw InputError("a GGUF file cannot describe a Gemma 4 with no sliding window");
    }
    std::vector<uint8_t> are_local(spec_.layers.size());
    std::ranges::transform(spec_.layers, are_local.begin(),
                           [](const LayerSpec& layer) { return window_of(layer) > 0; });
    header_.add_flags(own("attention.sliding_window_pattern"), are_local);
    add_size("attention.sliding_window", window_of(local));
    add_size_by_layer("attention.head_count_kv",
                      [](const LayerSpec& layer) { return attention_of(layer).kv_heads; });
    for (const std::string key : {"attention.key_length", "attention.value_length"}) {
      add_size(key, attention_of(spec_.layers.back()).head_dim);
      add_size(key + "_swa", attention_of(local).head_dim);
    }
    write_rope(spec_.ropes.front());
    add_size("rope.dimension_count_swa", attention_of(local).head_dim);
    header_.add_f32(own("rope.freq_base_swa"), spec_.ropes.at(1).theta);
    // Without the key, llama.cpp caps them at 30.
    header_.add_f32(own("final_logit_softcapping"), spec_.logit_cap);
    add_size_by_layer("feed_forward_length", [&](const LayerSpec& layer) {
      const auto* both = std::get_if<MlpAndExpertsSpec>(&layer.mlp);
      return width_of(both != nullptr ? both->dense : std::get<DenseMlpSpec>(layer.mlp));
    });
    if (const ExpertsSpec* experts = local.experts()) write_expert_sizes(*experts);
    write_shared_layers();
    write_layer_inputs();
  }

  void write_shared_layers() {
    const int64_t shared = std::ranges::count_if(spec_.layers, [](const LayerSpec& layer) {
      return attention_of(layer).kv_layer.has_value();
    });
    add_size("attention.shared_kv_layers", shared);
    const int64_t first = std::ssize(spec_.layers) - shared;
    for (const LayerSpec& layer : std::span(spec_.layers).last(shared)) {
      if (first >= 2 && attention_of(layer).kv_layer == first - (window_of(layer) > 0 ? 2 : 1)) {
        continue;
      }
      throw InputError(
          "llama.cpp needs the last two layers before those of num_kv_shared_layers to be a local "
          "one and then a global one");
    }
  }

  void write_layer_inputs() {
    const auto& inputs = spec_.layer_inputs;
    const Parameter* table = inputs ? &spec_.parameters.at(inputs->table) : nullptr;
    if (table != nullptr && table->rows != spec_.vocabulary) {
      throw InputError("llama.cpp needs vocab_size_per_layer_input to equal vocab_size");
    }
    add_size("embedding_length_per_layer_input",
             table != nullptr ? table->columns / std::ssize(spec_.layers) : 0);
  }

  void write_qwen4(const AttentionSpec& attention) {
    const IndexerSpec& indexer = attention.indexer.value();
    if (indexer.group_tokens == 1 || attention.output.bias) {
      throw InputError("llama.cpp needs an indexer_compress_ratio above 1, and no attention_bias");
    }
    const auto rows_of = [&](ProjectionSpec part) { return spec_.parameters.at(part.weight).rows; };
    add_size("hyper_connection.count", spec_.streams);
    add_size("hyper_connection.low_rank", rows_of(spec_.final_mix.value().down));
    add_size("attention.indexer.head_count", (rows_of(indexer.projection) / indexer.head_dim) - 1);
    add_size("attention.indexer.key_length", indexer.head_dim);
    add_size("attention.indexer.top_k", indexer.chosen_groups * indexer.group_tokens);
    std::vector<int32_t> ratios(spec_.layers.size());
    std::ranges::transform(spec_.layers, ratios.begin(), [&](const LayerSpec& layer) {
      const bool is_sparse = std::holds_alternative<AttentionSpec>(layer.mixer);
      return static_cast<int32_t>(is_sparse ? indexer.group_tokens : 0);
    });
    header_.add_list(own("attention.compress_ratios"), ratios);
    add_gguf_ngram_keys(spec_, header_);
  }

  void write_gpt_oss(const AttentionSpec& attention) {
    const bool has_window = window_of(std::ranges::max(spec_.layers, {}, window_of)) > 0;
    if (spec_.head == spec_.embedding || !attention.output.bias || !has_window) {
      throw InputError(
          "a GGUF file cannot describe a gpt_oss model with a tied head, no attention_bias or no "
          "sliding window");
    }
    if (const RopeSpec& rope = spec_.ropes.front(); rope.yarn_context > 0) {
      header_.add_flag(own("rope.scaling.yarn_truncate"), rope.yarn_truncates);
    }
  }

  void write_factors(const AttentionSpec& attention) {
    header_.add_f32(own("embedding_scale"), spec_.embedding_scale);
    header_.add_f32(own("attention.scale"), attention.scale);
    header_.add_f32(own("residual_scale"), spec_.layers.front().output_scale);
    header_.add_f32(own("logit_scale"), 1 / spec_.logit_scale);
  }

  void write_query_growth(QueryGrowth growth) {
    const RopeSpec& rope = spec_.ropes.front();
    header_.add_f32(own("attention.temperature_scale"), growth.rate);
    if (rope.factor == 1 || rope.yarn_context == 0) {
      add_size("rope.scaling.original_context_length", growth.period);
    } else if (rope.scale == 1) {
      header_.add_f32(own("rope.scaling.yarn_log_multiplier"), 1);
    }
  }

  void write_long_rope(const AttentionSpec& attention) {
    add_size("attention.sliding_window", attention.window);
    add_size("rope.scaling.original_context_length", spec_.context);
    header_.add_f32(own("rope.scaling.attn_factor"), spec_.ropes.front().scale);
  }

  // llama.cpp takes these for granted, and would not load the file.
  void refuse_other_shapes(const AttentionSpec& attention) const {
    if (name_ != "olmo2" && name_ != "phi3" && name_ != "qwen2moe") return;
    if (attention.query_heads * attention.head_dim != spec_.hidden) {
      throw InputError("llama.cpp needs this family's heads to add up to its hidden size");
    }
    if (name_ != "phi3" && spec_.head == spec_.embedding) {
      throw InputError("llama.cpp cannot tie this family's head to its embedding");
    }
  }

  const ModelSpec& spec_;
  std::string_view name_;
  gguf::HeaderWriter& header_;
};

bool are_close(float one, float other) {
  return std::abs(one - other) <= 1e-5F * std::abs(one);
}

std::vector<float> divisors_of(const RopeSpec& rope) {
  std::vector<float> divisors;
  for (const float frequency : rope.frequencies) {
    const double part =
        static_cast<double>(divisors.size()) / static_cast<double>(rope.frequencies.size());
    const auto divisor = static_cast<float>(std::pow(rope.theta, -part) / frequency);
    divisors.push_back(are_close(divisor, 1) ? 1 : divisor);
  }
  return divisors;
}

std::vector<float> proportional_divisors_of(const RopeSpec& rope) {
  std::vector<float> divisors(rope.frequencies.size());
  std::ranges::transform(rope.frequencies, divisors.begin(), [](float frequency) {
    return frequency == 0 ? gguf::stopping_divisor : 1;
  });
  return divisors;
}

// Each returns what differs, or "".
std::string_view difference_of(const DenseMlpSpec& one, const DenseMlpSpec& other) {
  return one.activation == other.activation ? "" : "activation function";
}

std::string_view difference_of(const ExpertsSpec& one, const ExpertsSpec& other) {
  if (one.normalizes != other.normalizes) return "norm_topk_prob";
  return difference_of(one.routed.front(), other.routed.front());
}

std::string_view difference_of(const MlpAndExpertsSpec& one, const MlpAndExpertsSpec& other) {
  const std::string_view of_dense = difference_of(one.dense, other.dense);
  return of_dense.empty() ? difference_of(one.experts, other.experts) : of_dense;
}

std::string_view difference_of(const AttentionSpec& one, const AttentionSpec& other) {
  if (one.rope.has_value() != other.rope.has_value()) return "choice of layers without rope";
  if (one.output.bias.has_value() != other.output.bias.has_value()) return "attention_bias";
  return are_close(one.scale, other.scale) ? "" : "scale of attention";
}

std::string_view difference_of(const DeltaNetSpec& one, const DeltaNetSpec& other) {
  if (one.gate_activation != other.gate_activation) return "output_gate_type";
  return one.activation == other.activation ? "" : "activation function";
}

}  // namespace

int64_t gguf_context(const ModelSpec& spec) {
  const std::string_view name = gguf::architecture_of(spec.family);
  int64_t context = spec.long_rope && name == "phi3" ? spec.long_rope->context : spec.context;
  if (has_local_layers(name)) return context;
  for (const LayerSpec& layer : spec.layers) {
    if (window_of(layer) > 0) context = std::min(context, window_of(layer));
  }
  return context;
}

void add_gguf_architecture(const ModelSpec& spec, gguf::HeaderWriter& header) {
  ArchitectureWriter(spec, header).write();
}

std::vector<RopeDivisors> gguf_rope_divisors(const ModelSpec& spec) {
  const std::string_view name = gguf::architecture_of(spec.family);
  if (name == "gemma4") {
    return {{gguf::rope_divisors_name, proportional_divisors_of(spec.ropes.front())}};
  }
  if ((name != "llama" && name != "phi3") || spec.ropes.front().factor != 1) return {};
  const RopeSpec& rope = spec.ropes.front();
  const std::vector<float> divisors = divisors_of(rope);
  const bool divides = std::ranges::count(divisors, 1.0F) != std::ssize(divisors);
  if (name == "llama" && divides) return {{gguf::rope_divisors_name, divisors}};
  if (name == "llama" || (!divides && !spec.long_rope && rope.scale == 1)) return {};
  return {{gguf::long_factors_name, spec.long_rope ? divisors_of(spec.long_rope->rope) : divisors},
          {gguf::short_factors_name, divisors}};
}

void check_gguf_describes(const ModelSpec& spec, const ModelSpec& read_back) {
  const auto refuse_if_any = [](std::string_view difference) {
    if (difference.empty()) return;
    throw InputError(
        "a GGUF file cannot describe this model's {}, so llama.cpp would run another model",
        difference);
  };
  const auto compare = [&](const auto& one, const auto& other) {
    if (one.index() != other.index()) refuse_if_any("order of layers");
    std::visit([&]<class Kind>(
                   const Kind& own) { refuse_if_any(difference_of(own, std::get<Kind>(other))); },
               one);
  };
  for (size_t layer = 0; layer < spec.layers.size(); ++layer) {
    compare(spec.layers[layer].mixer, read_back.layers.at(layer).mixer);
    compare(spec.layers[layer].mlp, read_back.layers.at(layer).mlp);
    const auto* attention = std::get_if<AttentionSpec>(&spec.layers[layer].mixer);
    if (attention == nullptr || !attention->rope) continue;
    const RopeSpec& rope = spec.ropes.at(*attention->rope);
    const RopeSpec& other = read_back.ropes.at(*attention->rope);
    if (!are_close(rope.scale, other.scale) ||
        !std::ranges::equal(rope.frequencies, other.frequencies, are_close)) {
      refuse_if_any("scaling of rope");
    }
  }
}

}  // namespace shardlm
