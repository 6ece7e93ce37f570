#include "formats/gguf/config.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "formats/gguf/blocks.h"
#include "formats/model_config.h"

namespace shardlm::gguf {
namespace {

struct Architecture {
  std::string_view name;
  std::string_view model_type;
  std::string_view model_class;
};

// llama.cpp runs Mistral and Mixtral as Llama, with no sliding window. A type is written as the
// first architecture that has it.
constexpr auto architectures = std::to_array<Architecture>({
    {"gemma3", "gemma3_text", "Gemma3ForCausalLM"},
    {"gemma4", "gemma4_text", "Gemma4ForCausalLM"},
    {"gpt-oss", "gpt_oss", "GptOssForCausalLM"},
    {"gpt2", "gpt2", "GPT2LMHeadModel"},
    {"granite", "granite", "GraniteForCausalLM"},
    {"llama", "llama", "LlamaForCausalLM"},
    {"mistral3", "ministral3", "Ministral3ForCausalLM"},
    {"olmo2", "olmo2", "Olmo2ForCausalLM"},
    {"phi3", "phi3", "Phi3ForCausalLM"},
    {"qwen2", "qwen2", "Qwen2ForCausalLM"},
    {"qwen2moe", "qwen2_moe", "Qwen2MoeForCausalLM"},
    {"qwen3", "qwen3", "Qwen3ForCausalLM"},
    {"qwen35", "qwen3_5_text", "Qwen3_5ForCausalLM"},
    {"qwen35moe", "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"},
    {"qwen3moe", "qwen3_moe", "Qwen3MoeForCausalLM"},
    {"qwen3next", "qwen3_next", "Qwen3NextForCausalLM"},
    {"qwen3vl", "qwen3", "Qwen3ForCausalLM"},
    {"qwen3vlmoe", "qwen3_moe", "Qwen3MoeForCausalLM"},
    {"qwen4exp", "qwen4_exp_text", "Qwen4ExpForCausalLM"},
    {"smollm3", "smollm3", "SmolLM3ForCausalLM"},
});

const Architecture& find_architecture(const JsonObject& metadata) {
  const auto kind = metadata.find<std::string>("general.type").value_or("model");
  if (kind != "model") metadata.refuse("general.type", "only a language model can be run");
  const auto name = metadata.get<std::string>("general.architecture");
  const auto* found = std::ranges::find(architectures, name, &Architecture::name);
  if (found != architectures.end()) return *found;
  std::vector<std::string_view> known(architectures.size());
  std::ranges::transform(architectures, known.begin(), &Architecture::name);
  metadata.refuse("general.architecture",
                  fmt::format("the supported ones are {}", fmt::join(known, ", ")));
}

// Whoever multiplies it back rounds down.
double part_of(int64_t width, int64_t whole) {
  const double part = static_cast<double>(width) / static_cast<double>(whole);
  return part * static_cast<double>(whole) < static_cast<double>(width) ? part + 1e-9 : part;
}

class ConfigReader {
 public:
  explicit ConfigReader(const ModelFile& file)
      : file_(file), metadata_(file.metadata()), architecture_(find_architecture(metadata_)) {}

  int64_t layers() const {
    const int64_t blocks = metadata_.get<int64_t>(own("block_count"), {1, 4096});
    return blocks -
           metadata_.find<int64_t>(own("nextn_predict_layers"), {0, blocks - 1}).value_or(0);
  }

  Json read() {
    refuse_ollamas_layout();
    refuse_unimplemented();
    read_outer();
    const std::string_view name = architecture_.name;
    if (name == "gpt2") {
      read_gpt2();
      return config_;
    }
    if (name == "gemma4") {
      read_gemma4();
      return config_;
    }
    read_llama_like();
    if (has_experts()) read_experts();
    if (is_hybrid()) read_recurrent_layers();
    if (name == "llama" && metadata_.is_set(own("expert_count"))) read_mixtral();
    if (name == "granite") read_granite();
    if (name == "mistral3") read_ministral();
    if (name == "olmo2") read_olmo();
    if (name == "phi3") read_phi();
    if (name == "qwen4exp") read_qwen4();
    if (name == "smollm3") config_["pad_token_id"] = nullptr;
    if (name == "gemma3") read_gemma();
    if (name == "gpt-oss") read_gpt_oss();
    return config_;
  }

 private:
  std::string own(std::string_view key) const {
    return fmt::format("{}.{}", architecture_.name, key);
  }

  bool is_hybrid() const { return architecture_.name.starts_with("qwen35") || is_always_mixture(); }
  bool has_experts() const { return architecture_.name.ends_with("moe") || is_always_mixture(); }
  bool is_always_mixture() const {
    return architecture_.name == "qwen3next" || architecture_.name == "qwen4exp";
  }

  void change_type(std::string_view model_type, std::string_view model_class) {
    config_.update({{"model_type", model_type}, {"architectures", {model_class}}});
  }

  int64_t size(std::string_view key) const {
    return metadata_.get<int64_t>(own(key), {1, 1 << 30});
  }
  int64_t size_or(std::string_view key, int64_t absent) const {
    return metadata_.has(own(key)) ? size(key) : absent;
  }
  double number_or(std::string_view key, double absent) const {
    return metadata_.find<double>(own(key)).value_or(absent);
  }

  void require(std::string_view key, double ours) const {
    if (number_or(key, ours) == ours) return;
    metadata_.refuse(own(key), fmt::format("only {} is implemented", ours));
  }

  // For some families Ollama has a converter of its own, whose files leave out settings that it
  // knows by itself.
  void refuse_ollamas_layout() const {
    const auto is_ollamas = [&](const auto& named) {
      if (!tower_of(file_, named.first).empty()) return false;
      return named.first.starts_with("v.") || named.first.starts_with("mtp.");
    };
    if (metadata_.has(own("rope.global.freq_base")) ||
        std::ranges::any_of(file_.tensors(), is_ollamas)) {
      throw InputError(
          "{}: has Ollama's own layout for this family, which is not supported; use a file that "
          "llama.cpp's converter made, as those on the hub are",
          file_.path().string());
    }
  }

  void refuse_unimplemented() const {
    for (const std::string& key : file_.header().keys()) {
      if (key.starts_with("prism."))
        metadata_.fail(key, "marks rotated weights, which are not supported");
    }
    if (!metadata_.find<bool>(own("attention.causal")).value_or(true)) {
      metadata_.refuse(own("attention.causal"), "only causal language models are supported");
    }
    for (const std::string_view key :
         {"attention.clamp_kqv", "attention.max_alibi_bias", "attn_logit_softcapping"}) {
      require(key, 0);
    }
    const auto require_no_factor = [&](std::string_view key) {
      if (metadata_.is_set(own(key))) require(key, 1);
    };
    const std::string_view name = architecture_.name;
    require_no_factor("expert_weights_scale");
    if (name != "gemma4") require("final_logit_softcapping", 0);
    if (name != "granite") {
      require("attention.scale", 0);
      std::ranges::for_each(std::array{"embedding_scale", "logit_scale", "residual_scale"},
                            require_no_factor);
    }
    if (name != "mistral3") require("rope.scaling.yarn_log_multiplier", 0);
    if (name != "phi3" || file_.find(long_factors_name) == nullptr) {
      require_no_factor("rope.scaling.attn_factor");
    }
    if (!has_experts() && name != "llama" && name != "gpt-oss" && name != "gemma4") {
      require("expert_count", 0);
    }
  }

  void read_outer() {
    const TensorEntry* embedding = file_.find("token_embd.weight");
    if (embedding == nullptr) {
      throw InputError("{}: has no token_embd.weight, so it is not a whole model",
                       file_.path().string());
    }
    const std::optional<DType> element = traits_of(embedding->type).element;
    config_ = {{"architectures", {architecture_.model_class}},
               {"model_type", architecture_.model_type},
               {"dtype", element.value_or(DType::bf16) == DType::bf16 ? "bfloat16" : "float32"},
               {"vocab_size", embedding->shape.front()},
               {"tie_word_embeddings", file_.find("output.weight") == nullptr}};
    const auto is_quantized = [](const auto& named) {
      return !traits_of(named.second.type).element;
    };
    if (std::ranges::any_of(file_.tensors(), is_quantized)) config_[from_quantized_key] = true;
    for (const auto& [key, name] : {std::pair{"bos_token_id", "bos"}, {"eos_token_id", "eos"}}) {
      const auto id = metadata_.find<int64_t>(fmt::format("tokenizer.ggml.{}_token_id", name));
      config_[key] = id && *id < embedding->shape.front() ? Json(*id) : Json();
    }
  }

  void read_gpt2() {
    config_.update(
        {{"n_embd", size("embedding_length")},
         {"n_positions", size("context_length")},
         {"n_layer", layers()},
         {"n_head", size("attention.head_count")},
         {"n_inner", size("feed_forward_length")},
         {"layer_norm_epsilon", metadata_.get<double>(own("attention.layer_norm_epsilon"))}});
  }

  bool has_tensor(std::string_view ending) const {
    return std::ranges::any_of(file_.tensors(),
                               [&](const auto& named) { return named.first.ends_with(ending); });
  }

  // Returns the size of a head.
  int64_t read_shared_sizes() {
    const int64_t hidden = size("embedding_length");
    const int64_t heads = size("attention.head_count");
    const int64_t head_dim = size_or("attention.key_length", hidden / heads);
    require("attention.value_length", static_cast<double>(head_dim));
    config_.update(
        {{"hidden_size", hidden},
         {"max_position_embeddings", size("context_length")},
         {"num_hidden_layers", layers()},
         {"num_attention_heads", heads},
         {"head_dim", head_dim},
         {"rms_norm_eps", metadata_.get<double>(own("attention.layer_norm_rms_epsilon"))}});
    return head_dim;
  }

  void read_llama_like() {
    const int64_t head_dim = read_shared_sizes();
    config_["num_key_value_heads"] =
        size_or("attention.head_count_kv", size("attention.head_count"));
    config_["rope_parameters"] = read_rope(head_dim);
    // Of Llama 3's scaling, a file keeps only what divides each frequency. LongRoPE can say that.
    if (file_.find(rope_divisors_name) != nullptr) {
      add_divisors(rope_divisors_name, rope_divisors_name, config_["rope_parameters"]);
    }
    if (!has_experts()) {
      config_["intermediate_size"] = size("feed_forward_length");
    }
    if (has_tensor(".attn_output.bias")) config_["attention_bias"] = true;
    if (has_tensor(".ffn_down.bias")) config_["mlp_bias"] = true;
  }

  Json read_rope(int64_t head_dim) const {
    // Only the oldest Llama files may leave it out.
    const double theta = architecture_.name == "llama"
                             ? number_or("rope.freq_base", 10000)
                             : metadata_.get<double>(own("rope.freq_base"));
    Json rope{{"rope_type", "default"}, {"rope_theta", theta}};
    if (is_hybrid() || architecture_.name == "phi3") {
      rope["partial_rotary_factor"] = part_of(size_or("rope.dimension_count", head_dim), head_dim);
    } else {
      require("rope.dimension_count", static_cast<double>(head_dim));
    }

    const auto type = metadata_.find<std::string>(own("rope.scaling.type")).value_or("linear");
    const double factor = number_or("rope.scaling.factor", number_or("rope.scale_linear", 0));
    if (type == "yarn") {
      add_yarn(rope);
    } else if (type != "linear" && type != "none") {
      metadata_.refuse(own("rope.scaling.type"), "only linear and yarn are supported");
    } else if (type == "linear" && factor != 0 && factor != 1) {
      rope.update({{"rope_type", "linear"}, {"factor", factor}});
    }
    return rope;
  }

  void add_yarn(Json& rope) const {
    require("rope.scaling.yarn_ext_factor", 1);
    rope.update({{"rope_type", "yarn"},
                 {"factor", metadata_.get<double>(own("rope.scaling.factor"))},
                 {"original_max_position_embeddings", original_context()}});
    for (const auto& [key, name] : {std::pair{"beta_fast", "beta_fast"},
                                    {"beta_slow", "beta_slow"},
                                    {"attention_factor", "attn_factor"}}) {
      const auto value = metadata_.find<double>(own(fmt::format("rope.scaling.yarn_{}", name)));
      if (value) rope[key] = *value;
    }
    if (const auto truncates = metadata_.find<bool>(own("rope.scaling.yarn_truncate"))) {
      rope["truncate"] = *truncates;
    }
  }

  // Empty if the file ends before them. A header alone is enough for a plan, and whoever needs the
  // weights finds them missing.
  std::vector<float> read_divisors(std::string_view name, bool are_allowed) const {
    const TensorEntry* tensor = file_.find(name);
    if (tensor == nullptr || tensor->shape.size() != 1 || tensor->shape[0] > 4096 || !are_allowed) {
      throw InputError("{}: {} does not fit the rope that the header describes",
                       file_.path().string(), name);
    }
    if (tensor->bytes.end > tensor->file->size_bytes()) return {};
    std::vector<std::byte> bytes(tensor->bytes.size());
    tensor->file->read(tensor->bytes.begin, bytes);
    std::vector<float> divisors(tensor->shape[0]);
    dequantize(tensor->type, bytes.data(), divisors);
    return divisors;
  }

  void add_divisors(std::string_view short_name, std::string_view long_name, Json& rope) const {
    const bool is_unscaled = rope["rope_type"] == "default";
    const std::vector<float> within = read_divisors(short_name, is_unscaled);
    const std::vector<float> past = read_divisors(long_name, is_unscaled);
    if (within.empty() || past.empty()) return;
    rope.update({{"rope_type", "longrope"},
                 {"short_factor", within},
                 {"long_factor", past},
                 {"factor", 1.0},
                 {"attention_factor", factor_or_one("rope.scaling.attn_factor")},
                 {"original_max_position_embeddings", original_context()}});
  }

  // To llama.cpp, 0 is no factor.
  double factor_or_one(std::string_view key) const {
    return metadata_.is_set(own(key)) ? number_or(key, 1) : 1;
  }
  int64_t original_context() const {
    return size_or("rope.scaling.original_context_length", size("context_length"));
  }

  void read_experts() {
    const std::string_view name = architecture_.name;
    const int64_t chosen = size("expert_used_count");
    // The first files of Qwen2-MoE have only the one width.
    const auto width = [&](std::string_view key, int64_t parts) {
      const bool is_implied = name == "qwen2moe" && !metadata_.has(own(key));
      return is_implied ? size("feed_forward_length") / parts : size(key);
    };
    config_.update({{"num_experts", size("expert_count")},
                    {"num_experts_per_tok", chosen},
                    {"moe_intermediate_size", width("expert_feed_forward_length", chosen)},
                    {"norm_topk_prob", name != "qwen2moe"}});
    if (is_hybrid() || name == "qwen2moe") {
      config_["shared_expert_intermediate_size"] = width("expert_shared_feed_forward_length", 1);
    }
    if (name == "qwen2moe") config_["qkv_bias"] = has_tensor(".attn_q.bias");
  }

  void read_mixtral() {
    change_type("mixtral", "MixtralForCausalLM");
    config_.update({{"num_local_experts", size("expert_count")},
                    {"num_experts_per_tok", size("expert_used_count")}});
  }

  void read_granite() {
    if (const std::string key = own("rope.scaling.finetuned");
        !metadata_.find<bool>(key).value_or(true)) {
      metadata_.refuse(key, "a Granite without rope is not implemented");
    }
    const double scale = number_or("attention.scale", 0);
    config_.update({{"embedding_multiplier", factor_or_one("embedding_scale")},
                    {"residual_multiplier", factor_or_one("residual_scale")},
                    {"logits_scaling", metadata_.get<double>(own("logit_scale"))},
                    {"attention_multiplier",
                     scale != 0 ? scale : 1 / std::sqrt(config_["head_dim"].get<double>())}});
  }

  void read_ministral() {
    Json& rope = config_["rope_parameters"];
    rope.update({{"llama_4_scaling_beta", number_or("attention.temperature_scale", 0)},
                 {"original_max_position_embeddings", original_context()}});
    if (const double under = number_or("rope.scaling.yarn_log_multiplier", 0); under != 0) {
      rope.update({{"mscale", 1.0}, {"mscale_all_dim", under}});
    }
  }

  void read_olmo() {
    if (!metadata_.is_set(own("attention.sliding_window"))) return;
    change_type("olmo3", "Olmo3ForCausalLM");
    read_local_layers(4, metadata_.get<double>(own("rope.freq_base")));
  }

  void read_phi() {
    config_.update(
        {{"original_max_position_embeddings", original_context()}, {"pad_token_id", nullptr}});
    if (metadata_.is_set(own("attention.sliding_window"))) {
      config_["sliding_window"] = size("attention.sliding_window");
    }
    if (file_.find(short_factors_name) != nullptr || file_.find(long_factors_name) != nullptr) {
      add_divisors(short_factors_name, long_factors_name, config_["rope_parameters"]);
    }
  }

  // By a flag for each layer, or else all but each `interval`th.
  void read_layer_types(std::string_view type, std::string_view key, int64_t interval) {
    std::vector<int64_t> flags;
    if (metadata_.is_list(own(key))) {
      flags = metadata_.get<std::vector<int64_t>>(own(key));
      if (std::ssize(flags) < layers()) metadata_.refuse(own(key), "there are more layers");
    }
    Json& types = config_["layer_types"];
    for (int64_t layer = 0, count = layers(); layer < count; ++layer) {
      const bool has_type = flags.empty() ? (layer + 1) % interval != 0 : flags[layer] != 0;
      types.push_back(has_type ? type : "full_attention");
    }
  }

  void read_recurrent_layers() {
    const int64_t value_heads = size("ssm.time_step_rank");
    config_.update({{"linear_conv_kernel_dim", size("ssm.conv_kernel")},
                    {"linear_key_head_dim", size("ssm.state_size")},
                    {"linear_num_key_heads", size("ssm.group_count")},
                    {"linear_num_value_heads", value_heads},
                    {"linear_value_head_dim", size("ssm.inner_size") / value_heads}});
    read_layer_types("linear_attention", "attention.recurrent_layers",
                     size_or("full_attention_interval", 4));
    // The converter takes Qwen3-Next's largest fused tensor apart, which leaves a Qwen3.5.
    if (architecture_.name == "qwen3next" && !has_tensor(".ssm_in.weight")) {
      change_type("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM");
    }
  }

  void read_qwen4() {
    const Json types = config_["layer_types"];
    const auto is_sparse = [&](int64_t layer) { return types[layer] == "full_attention"; };
    constexpr std::string_view ratios_key = "attention.compress_ratios";
    const auto ratios = metadata_.is_list(own(ratios_key))
                            ? metadata_.get<std::vector<int64_t>>(own(ratios_key))
                            : std::vector(types.size(), size(ratios_key));
    if (ratios.size() < types.size()) metadata_.refuse(own(ratios_key), "there are more layers");
    for (int64_t layer = 0; layer < std::ssize(types); ++layer) {
      if (!is_sparse(layer)) continue;
      const int64_t ratio = ratios[layer];
      if (ratio < 1 || config_.value("indexer_compress_ratio", ratio) != ratio) {
        metadata_.refuse(own(ratios_key), "the layers of attention must have one positive ratio");
      }
      config_["indexer_compress_ratio"] = ratio;
    }
    config_.update({{"hc_count", size("hyper_connection.count")},
                    {"hc_lowrank", size("hyper_connection.low_rank")},
                    {"indexer_n_heads", size("attention.indexer.head_count")},
                    {"indexer_kv_heads", 1},
                    {"indexer_head_dim", size("attention.indexer.key_length")},
                    {"indexer_budget", size("attention.indexer.top_k")},
                    {"output_gate_type", "sigmoid"}});
    if (metadata_.is_set(own("ple.layers"))) read_ngrams();
  }

  // The hash's multipliers have no place in a config, and are read with the table.
  void read_ngrams() {
    const auto numbers = metadata_.get<std::vector<int64_t>>(own("ple.layers"));
    if (numbers.size() != 1 || !Range{0, layers()}.contains(numbers.front())) {
      metadata_.refuse(own("ple.layers"), "it must name one of the layers");
    }
    const TensorEntry* table = file_.find(ngram_table_name);
    if (table == nullptr) {
      throw InputError("{}: lacks {}, which its header calls for", file_.path().string(),
                       ngram_table_name);
    }
    const auto sizes = metadata_.get<std::vector<int64_t>>(own("ple.head_vocab_sizes"));
    if (sizes.empty()) metadata_.refuse(own("ple.head_vocab_sizes"), "each head needs one");
    const int64_t length = metadata_.get<int64_t>(own("ple.ngram_size"), {2, 8});
    const int64_t heads = metadata_.get<int64_t>(own("ple.heads_per_ngram"), {1, 64});
    const int64_t rows = table->shape.front();
    const Json ends = config_["eos_token_id"];
    config_.update(
        {{"ple_layer_ids", {numbers.front() + 1}},
         {"ple_embed_dim", (length - 1) * heads * size("embedding_length_per_layer_input")},
         {"ple_conv_kernel_size", size("ple.conv_kernel")},
         {"ngram_size", length},
         {"heads_per_ngram", heads},
         {"ngram_vocab_size_base", sizes.front()},
         // Whatever the heads add up to is thus padded as in the file.
         {"make_ngram_vocab_size_divisible_by", rows},
         {"split_ngram_parts", rows >= (1 << 20) ? 128 : 1},
         {"eos_token_id", metadata_.get<int64_t>(own("ple.eos_token_id"))}});
    if (!ends.is_null()) set_eos_ids(config_, ends);
  }

  void read_local_layers(int64_t usual_interval, double local_theta) {
    constexpr std::string_view pattern = "attention.sliding_window_pattern";
    int64_t interval = 1;
    if (metadata_.is_set(own("attention.sliding_window"))) {
      config_["sliding_window"] = size("attention.sliding_window");
      interval = metadata_.is_list(own(pattern)) ? 1 : size_or(pattern, usual_interval);
    }
    read_layer_types("sliding_attention", pattern, interval);
    const Json local{{"rope_type", "default"}, {"rope_theta", local_theta}};
    config_["rope_parameters"] =
        Json{{"full_attention", config_["rope_parameters"]}, {"sliding_attention", local}};
  }

  void read_gemma() {
    read_local_layers(6, number_or("rope.freq_base_swa", 10000));
    config_["query_pre_attn_scalar"] = gemma_attention_divisor(
        layers(), size("embedding_length"), size("attention.head_count"), config_["head_dim"]);
  }

  void read_gemma4() {
    const int64_t global_dim = read_shared_sizes();
    const int64_t local_dim = size("attention.key_length_swa");
    require("attention.value_length_swa", static_cast<double>(local_dim));
    require("rope.dimension_count_swa", static_cast<double>(local_dim));
    const int64_t shared =
        metadata_.find<int64_t>(own("attention.shared_kv_layers"), {0, layers() - 1}).value_or(0);
    const double cap = number_or("final_logit_softcapping", 0);
    config_.update({{"head_dim", local_dim},
                    {"num_kv_shared_layers", shared},
                    {"hidden_size_per_layer_input",
                     metadata_.get<int64_t>(own("embedding_length_per_layer_input"))},
                    {"vocab_size_per_layer_input", config_["vocab_size"]},
                    {"final_logit_softcapping", cap != 0 ? Json(cap) : Json()},
                    {"sliding_window", size("attention.sliding_window")},
                    {"rope_parameters", read_proportional_rope(global_dim)}});
    read_local_layers(6, number_or("rope.freq_base_swa", 10000));
    read_gemma4_heads(global_dim);

    constexpr std::string_view width_key = "feed_forward_length";
    const int64_t first_shared = layers() - shared;
    const auto [width, later_width] =
        sizes_of_two_kinds(width_key, [&](int64_t layer) { return layer >= first_shared; });
    if (later_width != width && later_width != 2 * width) {
      metadata_.refuse(own(width_key), "a layer that shares keys may only be twice as wide");
    }
    config_.update({{"intermediate_size", width}, {"use_double_wide_mlp", later_width != width}});
    // llama.cpp goes by the tensors too.
    if (!has_tensor(".ffn_gate_inp.weight")) return;
    config_.update({{"enable_moe_block", true},
                    {"num_experts", size("expert_count")},
                    {"top_k_experts", size("expert_used_count")},
                    {"moe_intermediate_size", size("expert_feed_forward_length")}});
  }

  // Of the layers of the first kind and of the second, from one size or a list with each layer's.
  // A kind with no layers has the other's.
  template <class IsSecond>
  std::array<int64_t, 2> sizes_of_two_kinds(std::string_view key, const IsSecond& is_second) const {
    if (!metadata_.is_list(own(key))) return {size(key), size(key)};
    const auto all = metadata_.get<std::vector<int64_t>>(own(key));
    if (std::ssize(all) != layers()) metadata_.refuse(own(key), "each layer needs one entry");
    std::array<std::optional<int64_t>, 2> sizes;
    for (int64_t layer = 0; layer < std::ssize(all); ++layer) {
      std::optional<int64_t>& of_kind = sizes.at(is_second(layer) ? 1 : 0);
      if (!Range{1, 1 << 30}.contains(all[layer]) || of_kind.value_or(all[layer]) != all[layer]) {
        metadata_.refuse(own(key), "layers of one kind must have one positive size");
      }
      of_kind = all[layer];
    }
    return {sizes[0].value_or(all[0]), sizes[1].value_or(all[0])};
  }

  void read_gemma4_heads(int64_t global_dim) {
    const Json types = config_["layer_types"];
    const auto is_global = [&](int64_t layer) { return types[layer] == "full_attention"; };
    const auto [local_heads, global_heads] =
        sizes_of_two_kinds("attention.head_count_kv", is_global);
    const auto first_global = std::find(types.begin(), types.end(), "full_attention");
    const auto lacks = [&](std::string_view module) {
      return file_.find(fmt::format("blk.{}.{}.weight", first_global - types.begin(), module)) ==
             nullptr;
    };
    const bool values_are_keys = lacks("attn_v") && lacks("attn_qkv");
    config_.update({{"num_key_value_heads", local_heads}, {"attention_k_eq_v", values_are_keys}});
    if (values_are_keys || global_heads == local_heads) {
      config_.update(
          {{"global_head_dim", global_dim}, {"num_global_key_value_heads", global_heads}});
      return;
    }
    // transformers heeds the key above only where the values are the keys.
    for (int64_t layer = 0; layer < std::ssize(types); ++layer) {
      if (!is_global(layer)) continue;
      config_["per_layer_config"][std::to_string(layer)] = {{"head_dim", global_dim},
                                                            {"num_key_value_heads", global_heads}};
    }
  }

  // A file turns the whole head, and divides the later pairs' frequencies down to nothing.
  Json read_proportional_rope(int64_t head_dim) const {
    Json rope = read_rope(head_dim);
    if (rope["rope_type"] == "yarn") {
      metadata_.refuse(own("rope.scaling.type"), "this family has only linear scaling");
    }
    const std::vector<float> divisors = read_divisors(rope_divisors_name, /*are_allowed=*/true);
    rope["rope_type"] = "proportional";
    if (divisors.empty()) return rope;
    const auto stopped = std::ranges::find_if(divisors, [](float each) { return each != 1; });
    if (std::ssize(divisors) != head_dim / 2 ||
        !std::all_of(stopped, divisors.end(),
                     [](float each) { return each >= stopping_divisor; })) {
      throw InputError(
          "{}: {} must have a 1 for each pair of a head that turns, then {} for the rest",
          file_.path().string(), rope_divisors_name, stopping_divisor);
    }
    rope["partial_rotary_factor"] = part_of(stopped - divisors.begin(), head_dim / 2);
    return rope;
  }

  void read_gpt_oss() {
    constexpr std::string_view pattern = "attention.sliding_window_pattern";
    config_.update({{"num_local_experts", size("expert_count")},
                    {"num_experts_per_tok", size("expert_used_count")},
                    {"intermediate_size", size("expert_feed_forward_length")},
                    {"sliding_window", size("attention.sliding_window")}});
    read_layer_types("sliding_attention", pattern,
                     metadata_.is_list(own(pattern)) ? 1 : size_or(pattern, 2));
    require("rope.freq_base_swa", metadata_.get<double>(own("rope.freq_base")));
  }

  const ModelFile& file_;
  const JsonObject& metadata_;
  const Architecture& architecture_;
  Json config_;
};

}  // namespace

Json read_config(const ModelFile& file) {
  return ConfigReader(file).read();
}

std::string_view architecture_of(std::string_view model_type) {
  if (model_type == "olmo3") return "olmo2";
  if (model_type == "qwen4_moe_text") return "qwen4exp";
  if (model_type == "gemma4_unified_text") return "gemma4";
  const auto* found = std::ranges::find(architectures, model_type, &Architecture::model_type);
  if (found != architectures.end()) return found->name;
  if (model_type == "ministral" || model_type == "mistral" || model_type == "mixtral") {
    return "llama";
  }
  throw InputError("GGUF files of the family {} are not supported", model_type);
}

bool has_prediction_head(const ModelFile& file) {
  return file.find(fmt::format("blk.{}.nextn.eh_proj.weight", ConfigReader(file).layers())) !=
         nullptr;
}

std::string_view tower_of(const ModelFile& file, std::string_view tensor) {
  if (file.metadata().find<std::string>("general.architecture") != "gemma4") return "";
  if (tensor.starts_with("a.")) return "audio tower";
  if (tensor.starts_with("mm.a.")) return "audio projector";
  if (tensor.starts_with("mm.")) return "vision projector";
  return tensor.starts_with("v.") || tensor.starts_with("model.vision_tower.") ? "vision tower"
                                                                               : "";
}

int64_t gemma_attention_divisor(int64_t layers, int64_t hidden, int64_t heads, int64_t head_dim) {
  // Only the 27B model differs, and llama.cpp knows it by its depth.
  return layers == 62 ? hidden / heads : head_dim;
}

}  // namespace shardlm::gguf
