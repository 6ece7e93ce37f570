// Turns a reply's tokens into text as they arrive.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "text/stop_filter.h"
#include "text/tokenizer.h"

namespace shardlm {

// What becomes of special tokens that are among the reply_markers.
enum class Markers : uint8_t { hidden, shown };

// The text of a hidden token if it is one of the reply_markers, else nothing.
std::string hidden_marker(const Tokenizer& tokenizer, int32_t id);

// The pieces that push() and finish() return are each valid UTF-8. Together they are the text that
// the reply adds to the prompt, without special tokens, up to the first stop string.
class ReplyText {
 public:
  // Throws InputError for a stop string that is empty or is not UTF-8.
  ReplyText(Tokenizer tokenizer, std::span<const int32_t> prompt_ids,
            std::vector<std::string> stop_strings, Markers markers = Markers::hidden);

  // Returns the text that is now safe to show, which may be none.
  std::string push(int32_t id);

  // Whether a stop string has appeared. No more text comes after that.
  bool stopped() const { return stops_.stopped(); }

  // Returns what was held back. Call it once, after the last token.
  std::string finish();

 private:
  Tokenizer tokenizer_;
  StopFilter stops_;
  Markers markers_;
  std::string unfinished_;  // the first bytes of a character
  bool starts_text_;        // no token has been shown yet, in the prompt either
};

}  // namespace shardlm
