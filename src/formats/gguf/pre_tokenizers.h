// How byte-level tokenizers cut a text into words. A GGUF file has only a name for the way.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "formats/json/json_file.h"

namespace shardlm::gguf {

struct PreTokenizer {
  // A new file gets the first.
  std::vector<std::string_view> names;
  // Each cuts the pieces that the one before left.
  std::vector<std::string_view> patterns;
  // A word that is in the vocabulary is one token, whatever the merges say.
  bool ignores_merges = false;
  // Unless the file says.
  bool adds_bos = false;
  // To NFC.
  bool normalizes = false;
};

constexpr std::string_view gpt2_pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view llama3_pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view digit_pattern = R"(\p{N})";

std::span<const PreTokenizer> known_pre_tokenizers();

// The normalizer, the pre-tokenizer and the decoder of a tokenizer.json.
Json byte_level_steps(const PreTokenizer& way);

}  // namespace shardlm::gguf
