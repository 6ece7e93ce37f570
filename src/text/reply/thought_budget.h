// Closes a reply's thought once it has used up its tokens, by dictating the tokens that end it.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>

#include "text/reply/reply_parser.h"
#include "text/tokenizer/tokenizer.h"

namespace shardlm {

// What it dictates depends on the reply's tokens alone. It lets a character, a marker or a call
// that has begun come to its end first, so a thought may run a little over.
class ThoughtBudget {
 public:
  // The form must have a budget, which is for all the reply's thoughts together.
  ThoughtBudget(Tokenizer tokenizer, const ReplyForm& form);

  // The token that should come next, if the model is not to choose.
  std::optional<int32_t> next() const;

  // Takes each token of the reply. After another than next(), it starts again when it can.
  void accept(int32_t id);

 private:
  void close_if_due();

  Tokenizer tokenizer_;
  ReplyParser parser_;
  bool is_harmony_;
  int64_t tokens_left_;
  std::string closing_text_;
  std::deque<int32_t> closing_ids_;
  std::string unfinished_;  // the first bytes of a character
};

}  // namespace shardlm
