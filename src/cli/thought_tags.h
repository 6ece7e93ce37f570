// Shows a thought that comes apart from a reply's text as other models write theirs: in <think>
// tags.
#pragma once

#include <string>
#include <utility>

#include "text/reply/reply_parser.h"

namespace shardlm {

class ThoughtTags {
 public:
  // The piece's text, after a tag if it starts a thought or follows one.
  std::string show(const ReplyPiece& piece) {
    const bool thinks = piece.kind == ReplyPiece::Kind::reasoning;
    if (std::exchange(is_thinking_, thinks) == thinks) return piece.text;
    return (thinks ? std::string(think_begin) + '\n' : '\n' + std::string(think_end) + "\n\n") +
           piece.text;
  }

 private:
  bool is_thinking_ = false;
};

}  // namespace shardlm
