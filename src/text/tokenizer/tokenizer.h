// A model's own tokenizer: text to token ids and back, by the steps in its tokenizer.json.
#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

struct BridgeTokenizer;

namespace shardlm {

bool has_tokenizer(const std::filesystem::path& folder);
// The folder's tokenizer.json, unless it has only a file of tiktoken's.
std::filesystem::path find_tokenizer_file(const std::filesystem::path& folder);
// The text of the tokenizer.json that either file is, or stands for.
std::string read_tokenizer_json(const std::filesystem::path& file);

// How a vocabulary writes bytes that are no character on their own.
enum class ByteSpelling : uint8_t {
  none,
  alphabet,  // every token is written in GPT-2's 256 letters, one for each byte
  fallback,  // there are tokens such as <0xE2>
};

// What follows from the steps around the vocabulary.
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

// A token, and the bytes of a text that it came from. One that the tokenizer added has none.
struct LocatedToken {
  int32_t id;
  uint32_t begin;
  uint32_t end;
};

// Cheap to copy, and safe to use from several threads.
class Tokenizer {
 public:
  // Reads the tokenizer's file, and the settings files beside it.
  explicit Tokenizer(const std::filesystem::path& folder);

  // Throws InputError unless the text is valid UTF-8. `literal` has the ascending offsets of
  // characters that are not to be part of an added token, so that a spelling with one stays text.
  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens,
                              std::span<const uint32_t> literal = {}) const;

  // The first `count` tokens of encode(), in a time that does not grow with the text beyond them.
  std::vector<LocatedToken> locate(std::string_view text, bool add_special_tokens, size_t count,
                                   std::span<const uint32_t> literal = {}) const;

  const std::vector<AddedToken>& added_tokens() const { return *added_tokens_; }
  // Whether text may become an added token without spelling it exactly.
  bool folds_text() const { return folds_text_; }

  // Leaves out special tokens and ids that the tokenizer lacks. Bytes that form no character come
  // out as U+FFFD.
  std::string decode(std::span<const int32_t> ids) const;
  std::string decode_with_special_tokens(std::span<const int32_t> ids) const;

  // The bytes that a token adds to a text, which need not be whole characters. Some tokenizers
  // drop the space in front of a text's first token.
  std::string token_bytes(int32_t id, bool starts_text) const;

  // Whether decode() leaves this id out.
  bool is_hidden(int32_t id) const { return spelling(id).empty(); }

  // A lower bound on encode(text).size() that costs next to nothing, with which to refuse a huge
  // text before encoding it. It is 0 for a tokenizer that may drop or fuse any amount of text.
  size_t min_token_count(std::string_view text) const;

 private:
  std::string decode(std::span<const int32_t> ids, bool skip_special_tokens) const;
  std::string spelling(int32_t id) const;
  void find_token_bound(const PipelineTraits& traits);

  std::shared_ptr<BridgeTokenizer> handle_;
  std::shared_ptr<const std::vector<AddedToken>> added_tokens_;
  std::string origin_;
  ByteSpelling byte_spelling_ = ByteSpelling::none;
  bool folds_text_ = false;
  std::bitset<256> kept_bytes_;  // those that always end up in some token
  size_t max_bytes_per_token_ = 1;
};

}  // namespace shardlm
