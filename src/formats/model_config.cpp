#include "formats/model_config.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <nlohmann/json.hpp>
#include <system_error>
#include <vector>

#include "base/error.h"
#include "formats/model_files.h"
#include "formats/weights/weight_files.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view config_name = "config.json";

struct Wrapper {
  std::string_view model_type;
  std::string_view text_type;
  // If the outer config does not say.
  bool ties_head = false;
  // The inner config may name another type.
  bool has_any_text_model = false;
  // Where the text type's own config class has other defaults.
  std::string_view defaults = "{}";
  // What the multimodal model does, whatever its config says.
  std::string_view fixed = "{}";
};

constexpr auto wrappers = std::to_array<Wrapper>({
    {"gemma3", "gemma3_text", true},
    {"gemma4", "gemma4_text", true},
    {"gemma4_unified", "gemma4_unified_text", true},
    {.model_type = "mistral3",
     .text_type = "mistral",
     .ties_head = true,
     .has_any_text_model = true},
    {"qwen3_5", "qwen3_5_text"},
    {"qwen3_5_moe", "qwen3_5_moe_text"},
    // In text, Qwen3-VL's three positions are the same, which leaves Qwen3. transformers has no
    // other class that could load that text model by itself.
    {.model_type = "qwen3_vl",
     .text_type = "qwen3",
     .defaults = R"({"max_position_embeddings": 128000, "rope_theta": 500000.0})",
     .fixed = R"({"use_sliding_window": false})"},
    {.model_type = "qwen3_vl_moe",
     .text_type = "qwen3_moe",
     .defaults = R"({"max_position_embeddings": 128000, "rope_theta": 500000.0,
                     "intermediate_size": 5632, "num_attention_heads": 16,
                     "num_key_value_heads": 16, "moe_intermediate_size": 1408,
                     "num_experts": 60, "num_experts_per_tok": 4})",
     .fixed = R"({"use_sliding_window": false, "norm_topk_prob": true})"},
    {"qwen4", "qwen4_text"},
    {"qwen4_exp", "qwen4_exp_text"},
    {"qwen4_moe", "qwen4_moe_text"},
});

// These speak of the whole checkpoint, so the outer value wins.
constexpr auto outer_keys = std::to_array<const char*>(
    {"compression_config", "dtype", "is_encoder_decoder", "quantization", "quantization_config",
     "tokenizer_class", "torch_dtype", "transformers_weights"});

struct ConfigFile {
  std::string path;
  std::string text;
  JsonObject members;
  // Null for a text model.
  const Wrapper* wrapper = nullptr;
};

ConfigFile read_file(const fs::path& folder) {
  std::error_code ignored;
  const fs::path path = folder / config_name;
  if (is_directory(folder, ignored) && !exists(path, ignored)) refuse_gguf_folder(folder);
  const std::string text = read_model_text(path);
  const JsonObject members = JsonObject::parse(text, path.string());
  const std::string model_type = members.find<std::string>("model_type").value_or("");
  const auto* wrapper = std::ranges::find(wrappers, model_type, &Wrapper::model_type);
  return {path, text, members, wrapper == wrappers.end() ? nullptr : wrapper};
}

// "Qwen3Moe" of "qwen3_moe".
std::string class_stem(std::string_view model_type) {
  std::string stem;
  bool starts_word = true;
  for (const char letter : model_type) {
    const auto capital = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
    if (letter != '_') stem += starts_word ? capital : letter;
    starts_word = letter == '_';
  }
  return stem;
}

std::vector<std::string> text_architectures(const JsonObject& outer, std::string_view text_type) {
  constexpr std::string_view suffix = "ForConditionalGeneration";
  auto names = outer.get<std::vector<std::string>>("architectures");
  for (std::string& name : names) {
    if (!name.ends_with(suffix)) continue;
    name.resize(name.size() - suffix.size());
    if (!text_type.ends_with("_text")) name = class_stem(text_type);
    name += "ForCausalLM";
  }
  return names;
}

void add_implied_keys(const Wrapper& wrapper, const JsonObject& inner, Json& config) {
  const Json defaults = Json::parse(wrapper.defaults);
  for (const auto& [key, value] : defaults.items()) {
    // transformers writes that number under this other name.
    if (key == "num_experts" && inner.has("num_local_experts")) continue;
    if (!config.contains(key)) config[key] = value;
  }
  const Json fixed = Json::parse(wrapper.fixed);
  for (const auto& [key, value] : fixed.items()) {
    if (inner.has(key) && config.at(key) != value) {
      inner.refuse(key, fmt::format("only {} is implemented", value.dump()));
    }
    config[key] = value;
  }
}

Json unwrap(const ConfigFile& file) {
  const JsonObject& outer = file.members;
  // transformers' classes for text heed the inner flag, and those for images the outer. A head
  // that is stored apart unties the two in any case.
  const auto inner = outer.get<JsonObject>("text_config");
  const bool is_tied = inner.is_set("tie_word_embeddings") ||
                       outer.find<bool>("tie_word_embeddings").value_or(file.wrapper->ties_head);

  const Json whole = parse_json(file.text, file.path);
  Json config = whole.at("text_config");
  std::string text_type(file.wrapper->text_type);
  if (file.wrapper->has_any_text_model) {
    text_type = inner.find<std::string>("model_type").value_or(text_type);
  }
  config["model_type"] = text_type;
  add_implied_keys(*file.wrapper, inner, config);
  config["tie_word_embeddings"] = is_tied;
  if (outer.has("architectures")) config["architectures"] = text_architectures(outer, text_type);
  for (const char* key : outer_keys) {
    if (outer.has(key)) config[key] = whole.at(key);
  }
  if (outer.has("eos_token_id")) set_eos_ids(config, whole.at("eos_token_id"));
  return config;
}

}  // namespace

Json read_text_config_json(const fs::path& folder) {
  const ConfigFile file = read_file(folder);
  return file.wrapper == nullptr ? parse_json(file.text, file.path) : unwrap(file);
}

JsonObject read_text_config(const fs::path& folder) {
  const ConfigFile file = read_file(folder);
  if (file.wrapper == nullptr) return file.members;
  return JsonObject::parse(unwrap(file).dump(), file.path + " (the text model)");
}

void set_eos_ids(Json& config, const Json& ids) {
  const auto as_list = [](const Json& value) {
    return value.is_array() ? value : Json::array({value});
  };
  const bool has_ngrams = !config.value("ple_layer_ids", Json()).empty();
  Json& own = config["eos_token_id"];
  if (!has_ngrams || own.empty()) {
    own = ids;
    return;
  }
  own = Json::array({as_list(own).front()});
  for (const Json& id : as_list(ids)) {
    if (id != own.front()) own.push_back(id);
  }
  // transformers hashes with the first, and llama.cpp's converter with the last.
  if (own.size() > 1) own.push_back(Json(own.front()));
}

bool is_multimodal(const fs::path& folder) {
  return read_file(folder).wrapper != nullptr;
}

std::string_view multimodal_type_of(std::string_view text_type) {
  const auto* wrapper = std::ranges::find(wrappers, text_type, &Wrapper::text_type);
  return wrapper == wrappers.end() ? "" : wrapper->model_type;
}

}  // namespace shardlm
