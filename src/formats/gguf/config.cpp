#include "formats/gguf/config.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "formats/gguf/blocks.h"

namespace shardlm::gguf {
namespace {

struct Architecture {
  std::string_view name;
  std::string_view model_type;
  std::string_view model_class;
};

// llama.cpp runs Mistral as Llama, with no sliding window.
constexpr auto architectures = std::to_array<Architecture>({
    {"gemma3", "gemma3_text", "Gemma3ForCausalLM"},
    {"gpt2", "gpt2", "GPT2LMHeadModel"},
    {"llama", "llama", "LlamaForCausalLM"},
    {"qwen2", "qwen2", "Qwen2ForCausalLM"},
    {"qwen3", "qwen3", "Qwen3ForCausalLM"},
    {"qwen35", "qwen3_5_text", "Qwen3_5ForCausalLM"},
    {"qwen35moe", "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"},
    {"qwen3moe", "qwen3_moe", "Qwen3MoeForCausalLM"},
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
    read_llama_like();
    if (name.ends_with("moe")) read_experts();
    if (name.starts_with("qwen35")) read_recurrent_layers();
    if (name == "gemma3") read_gemma();
    return config_;
  }

 private:
  std::string own(std::string_view key) const {
    return fmt::format("{}.{}", architecture_.name, key);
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
    const auto is_ollamas = [](const auto& named) {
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
         {"attention.clamp_kqv", "attention.max_alibi_bias", "attention.scale",
          "attn_logit_softcapping", "final_logit_softcapping",
          "rope.scaling.yarn_log_multiplier"}) {
      require(key, 0);
    }
    for (const std::string_view key : {"embedding_scale", "expert_weights_scale", "logit_scale",
                                       "residual_scale", "rope.scaling.attn_factor"}) {
      if (metadata_.is_set(own(key))) require(key, 1);
    }
    if (!architecture_.name.ends_with("moe")) require("expert_count", 0);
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

  void read_llama_like() {
    const int64_t hidden = size("embedding_length");
    const int64_t heads = size("attention.head_count");
    const int64_t head_dim = size_or("attention.key_length", hidden / heads);
    require("attention.value_length", static_cast<double>(head_dim));
    config_.update(
        {{"hidden_size", hidden},
         {"max_position_embeddings", size("context_length")},
         {"num_hidden_layers", layers()},
         {"num_attention_heads", heads},
         {"num_key_value_heads", size_or("attention.head_count_kv", heads)},
         {"head_dim", head_dim},
         {"rms_norm_eps", metadata_.get<double>(own("attention.layer_norm_rms_epsilon"))},
         {"rope_parameters", read_rope(head_dim)}});
    if (!architecture_.name.ends_with("moe")) {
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
    const auto width = static_cast<double>(size_or("rope.dimension_count", head_dim));
    if (architecture_.name.starts_with("qwen35")) {
      // Whoever multiplies it back rounds down.
      const double part = width / static_cast<double>(head_dim);
      rope["partial_rotary_factor"] =
          part * static_cast<double>(head_dim) < width ? part + 1e-9 : part;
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
    if (const TensorEntry* divisors = file_.find("rope_freqs.weight"))
      add_divisors(*divisors, rope);
    return rope;
  }

  void add_yarn(Json& rope) const {
    require("rope.scaling.yarn_ext_factor", 1);
    rope.update({{"rope_type", "yarn"},
                 {"factor", metadata_.get<double>(own("rope.scaling.factor"))},
                 {"original_max_position_embeddings",
                  size_or("rope.scaling.original_context_length", size("context_length"))}});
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

  // Of Llama 3's scaling, a file keeps only what divides each frequency. LongRoPE can say that.
  void add_divisors(const TensorEntry& tensor, Json& rope) const {
    if (tensor.shape.size() != 1 || tensor.shape[0] > 4096 || rope["rope_type"] != "default") {
      throw InputError("{}: rope_freqs.weight does not fit the rope that the header describes",
                       file_.path().string());
    }
    // A header alone is enough for a plan, and whoever needs the weights finds them missing.
    if (tensor.bytes.end > tensor.file->size_bytes()) return;
    std::vector<std::byte> bytes(tensor.bytes.size());
    tensor.file->read(tensor.bytes.begin, bytes);
    std::vector<float> divisors(tensor.shape[0]);
    dequantize(tensor.type, bytes.data(), divisors);
    rope.update({{"rope_type", "longrope"},
                 {"short_factor", divisors},
                 {"long_factor", divisors},
                 {"factor", 1.0},
                 {"attention_factor", 1.0},
                 {"original_max_position_embeddings", size("context_length")}});
  }

  void read_experts() {
    config_.update({{"num_experts", size("expert_count")},
                    {"num_experts_per_tok", size("expert_used_count")},
                    {"moe_intermediate_size", size("expert_feed_forward_length")},
                    {"norm_topk_prob", true}});
    if (architecture_.name == "qwen35moe") {
      config_["shared_expert_intermediate_size"] = size("expert_shared_feed_forward_length");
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
  }

  void read_gemma() {
    constexpr std::string_view pattern = "attention.sliding_window_pattern";
    int64_t interval = 1;
    if (metadata_.is_set(own("attention.sliding_window"))) {
      config_["sliding_window"] = size("attention.sliding_window");
      interval = metadata_.is_list(own(pattern)) ? 1 : size_or(pattern, 6);
    }
    read_layer_types("sliding_attention", pattern, interval);
    const Json local{{"rope_type", "default"},
                     {"rope_theta", number_or("rope.freq_base_swa", 10000)}};
    config_["rope_parameters"] =
        Json{{"full_attention", config_["rope_parameters"]}, {"sliding_attention", local}};
    config_["query_pre_attn_scalar"] = gemma_attention_divisor(
        layers(), size("embedding_length"), size("attention.head_count"), config_["head_dim"]);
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
  const auto* found = std::ranges::find(architectures, model_type, &Architecture::model_type);
  return found == architectures.end() ? "llama" : found->name;
}

bool has_prediction_head(const ModelFile& file) {
  return file.find(fmt::format("blk.{}.nextn.eh_proj.weight", ConfigReader(file).layers())) !=
         nullptr;
}

int64_t gemma_attention_divisor(int64_t layers, int64_t hidden, int64_t heads, int64_t head_dim) {
  // Only the 27B model differs, and llama.cpp knows it by its depth.
  return layers == 62 ? hidden / heads : head_dim;
}

}  // namespace shardlm::gguf
