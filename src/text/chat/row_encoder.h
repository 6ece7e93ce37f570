// Turns rows of text and conversations into tokens, and says which of those are to be learned.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

#include "formats/data/row.h"
#include "text/chat/chat_writer.h"
#include "text/chat/control_tokens.h"
#include "text/text_files.h"
#include "text/tokenizer/tokenizer.h"

namespace shardlm {

struct TrainingToken {
  int32_t id = 0;
  bool is_learned = false;
};

struct EncodedRow {
  std::vector<TrainingToken> tokens;
  // Whether it spells a control token that stayed text.
  bool spells_control_token = false;
};

// Safe to use from several threads.
class RowEncoder {
 public:
  // `template_file` replaces the model's chat template. With `is_raw`, every text that goes through
  // no template may spell control tokens. An adapter's files replace the model's.
  RowEncoder(const std::filesystem::path& folder,
             const std::optional<std::filesystem::path>& template_file, bool is_raw = false,
             const std::optional<std::filesystem::path>& adapter_folder = {});

  // A row has no more than its first `count` tokens. A conversation gives several if its template
  // rewrites earlier turns.
  EncodedRow encode(const TextRow& row, size_t count, bool is_raw) const;
  std::vector<EncodedRow> encode(const ChatRow& row, size_t count) const;

  // The chosen row, then the rejected. As in TRL, every token is learned from where either row
  // leaves the tokens that the prompt has by itself.
  std::array<EncodedRow, 2> encode(const TextPair& pair, size_t count) const;
  std::array<EncodedRow, 2> encode(const ChatPair& pair, size_t count) const;

  // Whether a text that starts so may spell control tokens. One that starts with such a token was
  // rendered beforehand, unless that token can only end a text.
  bool is_raw(std::string_view start) const;

  // For a text that is encoded piece by piece: what the tokenizer puts before it, such as BOS, the
  // ids of a piece, and the EOS.
  const std::vector<int32_t>& leading_ids() const { return leading_ids_; }
  EncodedRow encode_piece(std::string_view piece, bool is_first, bool is_raw) const;
  int32_t eos_id() const;

 private:
  std::vector<EncodedRow> encode(const ChatRow& row, const ChatTemplate& chat, size_t count) const;
  RowEncoder(const TextFiles& files, bool has_new_template, bool is_raw);

  std::vector<uint32_t> literal_in(const TextRow& row, std::string_view text) const;
  void drop_repeated_bos(std::vector<TrainingToken>& tokens) const;
  std::string eos_text() const;

  std::filesystem::path folder_;
  Tokenizer tokenizer_;
  std::optional<ChatWriter> writer_;
  ControlTokens controls_;
  bool is_raw_;
  bool has_new_template_;
  bool is_eos_also_bos_;
  std::optional<int32_t> eos_id_;
  std::vector<int32_t> leading_ids_;
};

}  // namespace shardlm
