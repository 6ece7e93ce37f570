// What the files beside tokenizer.json say about a tokenizer, by transformers' rules.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "formats/json/json_file.h"

namespace shardlm {

// transformers' classes for the families that we run. A class has defaults for the named tokens.
enum class TokenizerClass : uint8_t { generic, gemma, gpt2, llama, qwen2, qwen3_5 };

// A token is an object in the form of tokenizer.json's "added_tokens", without the id.
struct TokenizerSettings {
  explicit TokenizerSettings(const std::filesystem::path& folder);

  // A true-or-false key of tokenizer_config.json. Null counts as absent.
  bool flag(const char* key, bool absent) const;

  std::string origin;  // the path of tokenizer_config.json
  Json config;         // its content, which is {} if there is no such file
  TokenizerClass tokenizer_class;
  std::map<uint32_t, Json> added_tokens;  // by their ids
  Json named_tokens = Json::object();     // "bos_token" and the like
  std::vector<Json> extra_tokens;         // special, but with no name
};

// A special token that matches its content alone.
Json special_token(std::string_view content);

}  // namespace shardlm
