// Turns rows of text and conversations into tokens, and says which of those are to be learned.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

#include "formats/data_row.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace shardlm {

struct TrainingToken {
  int32_t id = 0;
  bool is_learned = false;
};

// Safe to use from several threads.
class RowEncoder {
 public:
  // `template_file` replaces the model's chat template.
  RowEncoder(const std::filesystem::path& folder,
             const std::optional<std::filesystem::path>& template_file);

  // Both give no more than a row's first `count` tokens.
  std::vector<TrainingToken> encode(const TextRow& row, size_t count) const;
  std::vector<TrainingToken> encode(const ChatRow& row, size_t count) const;

  // For a text that is encoded piece by piece: what the tokenizer puts before it, such as BOS, the
  // ids of a piece, and the EOS.
  const std::vector<int32_t>& leading_ids() const { return leading_ids_; }
  std::vector<int32_t> encode_piece(std::string_view piece, bool is_first) const;
  int32_t eos_id() const;

 private:
  std::filesystem::path folder_;
  Tokenizer tokenizer_;
  std::optional<ChatTemplate> template_;
  std::optional<int32_t> eos_id_;
  std::vector<int32_t> leading_ids_;
};

}  // namespace shardlm
