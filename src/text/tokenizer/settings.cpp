#include "text/tokenizer/settings.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "formats/gguf/model_file.h"
#include "formats/json/json_member.h"
#include "formats/model_files.h"

namespace shardlm {
namespace {

// In the order in which transformers gives ids to those that the vocabulary lacks.
constexpr std::array standard_names = {"bos_token", "eos_token", "unk_token", "sep_token",
                                       "pad_token", "cls_token", "mask_token"};

Json read_optional_object(const std::filesystem::path& path) {
  if (!has_model_file(path)) return Json::object();
  Json object = read_model_json(path);
  if (!object.is_object()) throw InputError("{}: must hold a JSON object", path.string());
  return object;
}

std::string string_or_empty(const Json& object, const char* key) {
  const std::string* found = find_string(object, key);
  return found == nullptr ? "" : *found;
}

bool flag_at(const Json& object, const char* key, bool absent, std::string_view origin) {
  const Json* found = find_member(object, key);
  if (found == nullptr) return absent;
  if (!found->is_boolean()) throw InputError("{}: \"{}\" must be true or false", origin, key);
  return found->get<bool>();
}

// AutoTokenizer's choice. For two families it distrusts the class that the files name.
TokenizerClass choose_class(const Json& model_config, const Json& config) {
  const std::string family = string_or_empty(model_config, "model_type");
  if (family == "mistral" || family == "mixtral") return TokenizerClass::generic;
  if (family == "qwen2") return TokenizerClass::qwen2;

  std::string name = string_or_empty(config, "tokenizer_class");
  if (name.empty()) name = string_or_empty(model_config, "tokenizer_class");
  if (name.empty() && family.starts_with("gemma")) return TokenizerClass::gemma;
  if (name.empty() && family == "gpt2") return TokenizerClass::gpt2;
  if (name.empty() && (family.starts_with("qwen3_5") || family.starts_with("qwen4"))) {
    return TokenizerClass::qwen3_5;
  }
  if (name.empty() && family.starts_with("qwen")) return TokenizerClass::qwen2;
  if (name.starts_with("GemmaTokenizer")) return TokenizerClass::gemma;
  if (name.starts_with("GPT2Tokenizer")) return TokenizerClass::gpt2;
  if (name.starts_with("LlamaTokenizer")) return TokenizerClass::llama;
  if (name.starts_with("Qwen2Tokenizer")) return TokenizerClass::qwen2;
  if (name.starts_with("Qwen3_5Tokenizer")) return TokenizerClass::qwen3_5;
  return TokenizerClass::generic;
}

Json default_tokens(TokenizerClass tokenizer_class) {
  constexpr const char* end = "<|endoftext|>";
  switch (tokenizer_class) {
    case TokenizerClass::gemma:
      return {{"bos_token", "<bos>"},
              {"eos_token", "<eos>"},
              {"unk_token", "<unk>"},
              {"pad_token", "<pad>"},
              {"mask_token", "<mask>"}};
    case TokenizerClass::gpt2:
      return {{"bos_token", end}, {"eos_token", end}, {"unk_token", end}};
    case TokenizerClass::llama:
      return {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}};
    case TokenizerClass::qwen2:
    case TokenizerClass::qwen3_5:
      return {{"eos_token", end}, {"unk_token", end}, {"pad_token", end}};
    case TokenizerClass::generic:
      break;
  }
  return Json::object();
}

// A token is saved as a string, or as an object with some of its properties.
Json read_token(const Json& saved, bool always_special, std::string_view key,
                std::string_view origin) {
  if (saved.is_string()) return special_token(saved.get<std::string>());
  const auto content = saved.find("content");
  if (content == saved.end() || !content->is_string()) {
    throw InputError(R"({}: a token in "{}" must be a string or an object with a "content")",
                     origin, key);
  }
  Json token = special_token(content->get<std::string>());
  for (const char* property : {"single_word", "lstrip", "rstrip"}) {
    token[property] = flag_at(saved, property, false, origin);
  }
  const bool special = always_special || flag_at(saved, "special", false, origin);
  token["special"] = special;
  token["normalized"] = flag_at(saved, "normalized", !special, origin);
  return token;
}

std::map<uint32_t, Json> read_added_tokens(const Json& by_id, std::string_view origin) {
  std::map<uint32_t, Json> tokens;
  for (const auto& [key, saved] : by_id.items()) {
    uint32_t id = 0;
    if (std::from_chars(key.data(), key.data() + key.size(), id).ec != std::errc()) {
      throw InputError(R"({}: the keys of "added_tokens_decoder" must be token ids)", origin);
    }
    tokens[id] = read_token(saved, false, "added_tokens_decoder", origin);
  }
  return tokens;
}

// Lays one file's special tokens over those that `settings` has.
void read_special_tokens(const Json& file, std::string_view origin, TokenizerSettings& settings) {
  for (const auto& [key, saved] : file.items()) {
    const bool is_standard = std::ranges::find(standard_names, key) != standard_names.end();
    const bool is_extra = key == "extra_special_tokens" || key == "additional_special_tokens";
    if (saved.is_null()) {
      if (is_standard) settings.named_tokens[key] = nullptr;
    } else if (is_standard || (key.ends_with("_token") && !saved.is_boolean())) {
      settings.named_tokens[key] = read_token(saved, true, key, origin);
    } else if (is_extra && saved.is_object()) {
      for (const auto& [name, token] : saved.items()) {
        settings.named_tokens[name] = read_token(token, true, key, origin);
      }
    } else if (is_extra) {
      for (const Json& token : saved) {
        settings.extra_tokens.push_back(read_token(token, true, key, origin));
      }
    }
  }
}

}  // namespace

Json special_token(std::string_view content) {
  return {{"content", content}, {"single_word", false}, {"lstrip", false},
          {"rstrip", false},    {"normalized", false},  {"special", true}};
}

TokenizerSettings::TokenizerSettings(const std::filesystem::path& folder)
    : origin(folder / "tokenizer_config.json"),
      config(read_optional_object(origin)),
      tokenizer_class(gguf::is_model_file(folder)
                          ? TokenizerClass::generic
                          : choose_class(read_optional_object(folder / "config.json"), config)) {
  for (const char* name : standard_names) {
    named_tokens[name] = nullptr;
  }
  read_special_tokens(default_tokens(tokenizer_class), origin, *this);
  read_special_tokens(config, origin, *this);

  // "added_tokens_decoder" marks the newer layout, in which special_tokens_map.json is not read.
  if (const auto added = config.find("added_tokens_decoder"); added != config.end()) {
    added_tokens = read_added_tokens(*added, origin);
  } else {
    const std::filesystem::path map = folder / "special_tokens_map.json";
    read_special_tokens(read_optional_object(map), map.string(), *this);
  }
  for (const char* name : standard_names) {
    if (named_tokens[name].is_null()) named_tokens.erase(name);
  }
}

bool TokenizerSettings::flag(const char* key, bool absent) const {
  return flag_at(config, key, absent, origin);
}

}  // namespace shardlm
