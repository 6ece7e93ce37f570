// Writes a reply to standard output. A terminal gets its thought set apart, and nothing that could
// drive it; a pipe gets the text as the model wrote it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "cli/thought_tags.h"
#include "text/reply/reply_parser.h"

namespace shardlm {

class ReplyPrinter {
 public:
  ReplyPrinter();

  // Both get the whole reply, and one of them prints: as the service gives it, where a <think>
  // model's thought is still in the text, and split into thought and answer.
  void show_written(const ReplyPiece& piece);
  void show_split(const ReplyPiece& piece);

  void end_line() const;

 private:
  std::string dimmed(const std::string& text) const;

  bool is_terminal_;
  bool is_colored_;
  ThoughtTags tags_;
  // Of the latest piece.
  std::optional<bool> is_thinking_;
};

}  // namespace shardlm
