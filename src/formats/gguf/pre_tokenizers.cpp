#include "formats/gguf/pre_tokenizers.h"

#include <nlohmann/json.hpp>

namespace shardlm::gguf {
namespace {

// Spelled as in these models' own tokenizer.json, by which an export knows them.
constexpr std::string_view qwen2_pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view qwen35_pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N})"
    R"(| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view tekken_pattern =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"(|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view gpt4o_pattern =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

Json byte_level_step(bool cuts_words) {
  return {{"type", "ByteLevel"},
          {"add_prefix_space", false},
          {"trim_offsets", false},
          {"use_regex", cuts_words}};
}

}  // namespace

std::span<const PreTokenizer> known_pre_tokenizers() {
  static const std::vector<PreTokenizer> known{
      {.names = {"gpt-2", "phi-2", "olmo", "gigachat", "mellum"}, .patterns = {gpt2_pattern}},
      {.names = {"smollm", "starcoder", "refact", "command-r", "exaone", "minerva-7b"},
       .patterns = {digit_pattern, gpt2_pattern}},
      {.names = {"llama-bpe", "llama3", "llama-v3", "falcon3"},
       .patterns = {llama3_pattern},
       .ignores_merges = true,
       .adds_bos = true},
      {.names = {"smaug-bpe", "dbrx"}, .patterns = {llama3_pattern}},
      {.names = {"qwen2", "deepseek-r1-qwen"}, .patterns = {qwen2_pattern}, .normalizes = true},
      {.names = {"qwen35"}, .patterns = {qwen35_pattern}, .normalizes = true},
      {.names = {"tekken", "pixtral"},
       .patterns = {tekken_pattern},
       .ignores_merges = true,
       .adds_bos = true},
      {.names = {"gpt-4o"}, .patterns = {gpt4o_pattern}},
  };
  return known;
}

Json byte_level_steps(const PreTokenizer& way) {
  Json cuts = Json::array();
  for (const std::string_view pattern : way.patterns) {
    if (pattern == gpt2_pattern) continue;
    cuts.push_back({{"type", "Split"},
                    {"pattern", {{"Regex", pattern}}},
                    {"behavior", "Isolated"},
                    {"invert", false}});
  }
  cuts.push_back(byte_level_step(way.patterns.back() == gpt2_pattern));
  return {{"normalizer", way.normalizes ? Json{{"type", "NFC"}} : Json()},
          {"pre_tokenizer", {{"type", "Sequence"}, {"pretokenizers", cuts}}},
          {"decoder", byte_level_step(false)}};
}

}  // namespace shardlm::gguf
