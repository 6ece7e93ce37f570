#include "formats/model_config.h"

#include <algorithm>
#include <array>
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
};

constexpr auto wrappers = std::to_array<Wrapper>({
    {"gemma3", "gemma3_text", true},
    {"qwen3_5", "qwen3_5_text"},
    {"qwen3_5_moe", "qwen3_5_moe_text"},
});

// These speak of the whole checkpoint, so the outer value wins.
constexpr auto outer_keys = std::to_array<const char*>(
    {"compression_config", "dtype", "eos_token_id", "is_encoder_decoder", "quantization",
     "quantization_config", "tokenizer_class", "torch_dtype", "transformers_weights"});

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

std::vector<std::string> text_architectures(const JsonObject& outer) {
  constexpr std::string_view suffix = "ForConditionalGeneration";
  auto names = outer.get<std::vector<std::string>>("architectures");
  for (std::string& name : names) {
    if (name.ends_with(suffix))
      name.replace(name.size() - suffix.size(), std::string::npos, "ForCausalLM");
  }
  return names;
}

Json unwrap(const ConfigFile& file) {
  const JsonObject& outer = file.members;
  // transformers' classes for text heed the inner flag, and those for images the outer. A head
  // that is stored apart unties the two in any case.
  const bool is_tied = outer.get<JsonObject>("text_config").is_set("tie_word_embeddings") ||
                       outer.find<bool>("tie_word_embeddings").value_or(file.wrapper->ties_head);

  const Json whole = parse_json(file.text, file.path);
  Json config = whole.at("text_config");
  config["model_type"] = file.wrapper->text_type;
  config["tie_word_embeddings"] = is_tied;
  if (outer.has("architectures")) config["architectures"] = text_architectures(outer);
  for (const char* key : outer_keys) {
    if (outer.has(key)) config[key] = whole.at(key);
  }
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

bool is_multimodal(const fs::path& folder) {
  return read_file(folder).wrapper != nullptr;
}

std::string_view multimodal_type_of(std::string_view text_type) {
  const auto* wrapper = std::ranges::find(wrappers, text_type, &Wrapper::text_type);
  return wrapper == wrappers.end() ? "" : wrapper->model_type;
}

}  // namespace shardlm
