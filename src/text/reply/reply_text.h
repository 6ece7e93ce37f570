// Turns a reply's tokens into text as they arrive.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/reply_parser.h"
#include "text/reply/stop_filter.h"
#include "text/tokenizer/tokenizer.h"

namespace shardlm {

// What becomes of special tokens that are among the reply_markers.
enum class Markers : uint8_t { hidden, shown };

// The text of a hidden token if it is one of the reply_markers, or in Harmony one of its own.
// Otherwise nothing.
std::string hidden_marker(const Tokenizer& tokenizer, int32_t id, bool is_harmony);

Reasoning reasoning_after(const Tokenizer& tokenizer, std::span<const int32_t> prompt_ids,
                          ThoughtMarkers markers = {});

// For a reply of which nothing is known but its prompt: it may start with a thought, which stop
// strings pass over unless one of them is there to end it.
ReplyForm presumed_form(const Tokenizer& tokenizer, std::span<const int32_t> prompt_ids,
                        std::span<const std::string> stop_strings);

// The pieces that push() and finish() return are each valid UTF-8. Together they are the text that
// the reply adds to the prompt, without special tokens, up to the first stop string in its
// content. None counts in a thought, in a call or in the layout around those.
class ReplyText {
 public:
  // Throws InputError for a stop string that is empty or is not UTF-8.
  ReplyText(Tokenizer tokenizer, std::span<const int32_t> prompt_ids,
            std::vector<std::string> stop_strings, Markers markers = Markers::hidden,
            const ReplyForm& form = {});

  // Returns the text that is now safe to show, which may be none.
  std::string push(int32_t id);

  // Whether a stop string has appeared, or the only call that the form allows has ended.
  bool stopped() const { return stops_.stopped() || (parser_ && parser_->done()); }
  const std::optional<std::string>& stop_string() const { return stops_.found(); }

  // Returns what was held back. Call it once, after the last token.
  std::string finish();

 private:
  std::string filter(std::string_view text);
  void pass_hidden(std::string_view marker);
  void search(const std::vector<ReplyPiece>& pieces);
  // All of unreleased_ that comes before the unsure content and these last bytes.
  std::string release(size_t undecided_bytes);

  Tokenizer tokenizer_;
  StopFilter stops_;
  Markers markers_;
  bool is_harmony_;
  // Finds the content, unless that is all the text or does not matter.
  std::optional<ReplyParser> parser_;
  std::string unreleased_;
  size_t unsure_bytes_ = 0;  // of content that is, or may become, a stop string
  std::string unfinished_;   // the first bytes of a character
  bool starts_text_;         // no token has been shown yet, in the prompt either
};

}  // namespace shardlm
