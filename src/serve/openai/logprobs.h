// Tokens with their log-probabilities, in the forms of the two routes.
#pragma once

#include <cstddef>
#include <deque>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "formats/json/json_file.h"
#include "infer/request.h"
#include "text/tokenizer/tokenizer.h"

namespace shardlm::openai {

struct PlacedToken {
  ScoredToken scored;
  // In characters, from the start of the prompt.
  size_t offset = 0;
  // The first of a prompt has no score.
  bool is_scored = true;
};

size_t count_characters(std::string_view bytes);

// Places a prompt's tokens in its text. `scores` are for all but the first.
std::vector<PlacedToken> place_prompt(const Tokenizer& tokenizer, std::string_view text,
                                      int32_t first_id, std::vector<ScoredToken> scores);

// Holds a reply's tokens back for as long as their text is, so that they give no stop string away.
class ReplyTokens {
 public:
  ReplyTokens(Tokenizer tokenizer, size_t offset)
      : tokenizer_(std::move(tokenizer)), offset_(offset) {}

  // `text` is what the token made ready.
  void push(ScoredToken token, std::string_view text);
  // Releases the rest. After a stop string, that is only a token which began before it.
  void finish(bool met_stop_string);

  std::vector<PlacedToken> take() { return std::exchange(released_, {}); }

 private:
  struct Held {
    PlacedToken token;
    size_t begin_byte;
    size_t end_byte;
  };

  void release_first();

  Tokenizer tokenizer_;
  size_t offset_;
  size_t token_bytes_ = 0;
  size_t text_bytes_ = 0;
  std::deque<Held> held_;
  std::vector<PlacedToken> released_;
};

Json chat_logprobs(const Tokenizer& tokenizer, std::span<const PlacedToken> tokens);
Json completion_logprobs(const Tokenizer& tokenizer, std::span<const PlacedToken> tokens);

}  // namespace shardlm::openai
