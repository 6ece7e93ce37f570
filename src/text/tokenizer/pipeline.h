// The steps around a tokenizer's vocabulary, as tokenizer.json has them, and what follows from
// them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace shardlm {

// How a vocabulary writes bytes that are no character on their own.
enum class ByteSpelling : uint8_t {
  none,
  alphabet,  // every token is written in GPT-2's 256 letters, one for each byte
  fallback,  // there are tokens such as <0xE2>
};

struct PipelineTraits {
  ByteSpelling byte_spelling = ByteSpelling::none;
  bool normalizes = false;
  // Whether the normalizer makes the same of texts that look different, as NFKC and Lowercase do.
  bool folds = false;
  // The most bytes of text that one byte of a token's spelling stands for, given a vocabulary that
  // has every byte. It is 0 if no such limit is known.
  size_t max_shrinkage = 0;
  size_t longest_added_token_bytes = 0;
};

// A token that is found by its spelling, before a text is split into words.
struct AddedToken {
  std::string content;
  // By tokenizer.json or by the settings.
  bool is_special = false;
};

struct Pipeline {
  std::string added_tokens_json;  // for bridge_tokenizer_add_tokens
  std::vector<AddedToken> added_tokens;
  bool split_special_tokens = false;
  PipelineTraits traits;
};

// `saved_json` is the pipeline of the folder's tokenizer.json, from bridge_tokenizer_pipeline.
Pipeline read_pipeline(const std::filesystem::path& folder, std::string_view saved_json);

}  // namespace shardlm
