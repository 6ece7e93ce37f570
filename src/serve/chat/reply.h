// Turns the tokens of a request's choices into events: thought, text, calls and log-probabilities.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "infer/request.h"
#include "text/reply/reply_parser.h"
#include "text/tokenizer/tokenizer.h"

namespace shardlm::chat {

struct Event : ReplyPiece {
  // For the start of a call: an id that the model's template will take back.
  std::string call_id;
};

struct PlacedToken {
  ScoredToken scored;
  // In characters, from the start of the prompt.
  size_t offset = 0;
  // The first of a prompt has no score.
  bool is_scored = true;
};

enum class Finish : uint8_t { stop, length, tool_calls };

// What is new in one choice, which may be nothing.
struct Delta {
  size_t choice = 0;
  std::vector<Event> events;
  std::vector<PlacedToken> logprobs;
  // Set in the choice's last delta.
  std::optional<Finish> finish;
  // With that, if a stop string ended the choice.
  std::optional<std::string> stop_string;
};

struct Usage {
  // These two count each prompt once, however many choices it has.
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t completion_tokens = 0;
  // The likeliest tokens that were reported, at all positions together.
  int64_t top_logprobs = 0;
};

struct ChoiceSettings {
  std::shared_ptr<const ReplyForm> form;
  // Whether it is an assistant's message, which has no EOS, and is split by its form.
  bool is_message = false;
  bool has_logprobs = false;
  // A raw prompt's text, from whose start tokens are placed.
  std::shared_ptr<const std::string> prompt_text;
  bool echo = false;
};

// Takes what a Listener hears, in that order, on any one thread.
class Reply {
 public:
  explicit Reply(Tokenizer tokenizer);
  ~Reply();

  // Before any of the rest, for each of the generator's requests in turn.
  void add_choice(const shardlm::Request& request, const ChoiceSettings& settings);

  void add_cached(size_t choice, int64_t cached_tokens);
  void add_prompt(size_t choice, std::vector<ScoredToken> scores);
  Delta add_token(size_t choice, ScoredToken token, std::string_view text);
  Delta finish(size_t choice, const Completion& completion);

  bool is_finished() const { return unfinished_ == 0; }
  const Usage& usage() const { return usage_; }

 private:
  class Choice;

  Tokenizer tokenizer_;
  std::vector<std::unique_ptr<Choice>> choices_;
  size_t unfinished_ = 0;
  Usage usage_;
};

// Unlike a reply's text, these show special tokens.
std::string shown_bytes(const Tokenizer& tokenizer, int32_t id);

// `prefix`, then that many random letters and digits.
std::string random_id(std::string_view prefix, size_t length = 24);

}  // namespace shardlm::chat
