// A model's own tokenizer: text to token ids and back, as transformers' AutoTokenizer does it.
#pragma once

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

// Cheap to copy, and safe to use from several threads.
class Tokenizer {
 public:
  // Reads tokenizer.json, and the settings files beside it.
  explicit Tokenizer(const std::filesystem::path& folder);

  // Throws InputError unless the text is valid UTF-8.
  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens) const;

  // Leaves out special tokens and ids that the tokenizer lacks. Bytes that form no character come
  // out as U+FFFD.
  std::string decode(std::span<const int32_t> ids) const;

  // A lower bound on encode(text).size() that costs next to nothing, with which to refuse a huge
  // text before encoding it. It is 0 for a tokenizer that may drop or fuse any amount of text.
  size_t min_token_count(std::string_view text) const;

  // Whether decode() leaves this id out.
  bool is_hidden(int32_t id) const;

 private:
  std::shared_ptr<BridgeTokenizer> handle_;
  size_t max_bytes_per_token_ = 0;  // 0: there is no such limit
};

}  // namespace shardlm
