#include "serve/chat/reply.h"

#include <algorithm>
#include <array>
#include <deque>
#include <iterator>
#include <random>
#include <utility>

#include "text/grammar/unique_items.h"

namespace shardlm::chat {
namespace {

size_t count_characters(std::string_view bytes) {
  return std::ranges::count_if(bytes, [](unsigned char byte) { return (byte & 0xC0U) != 0x80U; });
}

// Places a prompt's tokens in its text. `scores` are for all but the first.
std::vector<PlacedToken> place_prompt(const Tokenizer& tokenizer, std::string_view text,
                                      int32_t first_id, std::vector<ScoredToken> scores) {
  std::vector<PlacedToken> tokens{{.scored = {.id = first_id}, .is_scored = false}};
  for (ScoredToken& score : scores)
    tokens.push_back({.scored = std::move(score)});
  size_t offset = 0;
  for (PlacedToken& token : tokens) {
    token.offset = offset;
    const std::string bytes = shown_bytes(tokenizer, token.scored.id);
    size_t size = std::min(bytes.size(), text.size());
    if (!text.starts_with(bytes)) {
      // The tokenizer added this token, or the space in front of it.
      if (tokenizer.is_hidden(token.scored.id)) continue;
      if (bytes.starts_with(' ') && text.starts_with(bytes.substr(1))) size = bytes.size() - 1;
    }
    offset += count_characters(text.substr(0, size));
    text.remove_prefix(size);
  }
  return tokens;
}

// Holds a reply's tokens back for as long as their text is, so that they give no stop string away.
class ReplyTokens {
 public:
  ReplyTokens(Tokenizer tokenizer, size_t offset)
      : tokenizer_(std::move(tokenizer)), offset_(offset) {}

  // `text` is what the token made ready.
  void push(ScoredToken token, std::string_view text) {
    const std::string bytes = tokenizer_.token_bytes(token.id, /*starts_text=*/false);
    held_.push_back({{std::move(token), offset_}, token_bytes_, token_bytes_ + bytes.size()});
    offset_ += count_characters(bytes);
    token_bytes_ += bytes.size();
    text_bytes_ += text.size();
    while (!held_.empty() && held_.front().end_byte <= text_bytes_)
      release_first();
    // A marker or a U+FFFD makes more text than its token has bytes.
    token_bytes_ = std::max(token_bytes_, text_bytes_);
  }

  // Releases the rest. After a stop string, that is only a token which began before it.
  void finish(bool met_stop_string) {
    while (!held_.empty() && (!met_stop_string || held_.front().begin_byte < text_bytes_)) {
      release_first();
    }
  }

  std::vector<PlacedToken> take() { return std::exchange(released_, {}); }

 private:
  struct Held {
    PlacedToken token;
    size_t begin_byte;
    size_t end_byte;
  };

  void release_first() {
    released_.push_back(std::move(held_.front().token));
    held_.pop_front();
  }

  Tokenizer tokenizer_;
  size_t offset_;
  size_t token_bytes_ = 0;
  size_t text_bytes_ = 0;
  std::deque<Held> held_;
  std::vector<PlacedToken> released_;
};

// Passes JSON on as it comes, unless its schema has sets. Then it waits for the end.
class SetFilter {
 public:
  SetFilter() = default;
  // The schema must outlive it.
  explicit SetFilter(std::string_view schema) : schema_(may_ask_for_sets(schema) ? schema : "") {}

  std::string push(std::string text) {
    if (schema_.empty()) return text;
    held_ += text;
    return {};
  }

  std::string finish() {
    return held_.empty() ? "" : without_repeats(std::exchange(held_, {}), schema_);
  }

 private:
  std::string_view schema_;
  std::string held_;
};

}  // namespace

class Reply::Choice {
 public:
  Choice(size_t index, const Tokenizer& tokenizer, const shardlm::Request& request,
         ChoiceSettings settings)
      : is_first_of_prompt(request.sampling.choice == 0),
        settings_(std::move(settings)),
        first_id_(request.prompt.front()),
        eos_ids_(request.eos_ids),
        tokens_(tokenizer, settings_.prompt_text ? count_characters(*settings_.prompt_text) : 0),
        delta_{.choice = index} {
    if (settings_.is_message) parser_.emplace(form());
    if (form().content_schema) content_filter_ = SetFilter(*form().content_schema);
    if (settings_.echo) emit(Kind::content, *settings_.prompt_text);
  }

  void add_prompt(const Tokenizer& tokenizer, std::vector<ScoredToken> scores) {
    delta_.logprobs = place_prompt(tokenizer, *settings_.prompt_text, first_id_, std::move(scores));
  }

  Delta add_token(ScoredToken token, std::string_view text) {
    if (settings_.has_logprobs && !(settings_.is_message && is_eos(token.id))) {
      tokens_.push(std::move(token), text);
    }
    if (parser_) {
      add(parser_->push(text));
    } else {
      emit(Kind::content, content_filter_.push(std::string(text)));
    }
    return take();
  }

  Delta finish(const Completion& completion) {
    const bool stopped = completion.finish_reason == FinishReason::stop;
    const bool met_stop_string =
        stopped && !completion.tokens.empty() && !is_eos(completion.tokens.back());
    tokens_.finish(met_stop_string);
    if (parser_) add(parser_->finish(stopped ? ReplyEnd::chosen : ReplyEnd::cut_off));
    emit(Kind::content, content_filter_.finish());
    emit(Kind::arguments, arguments_filter_.finish());
    delta_.finish = has_calls_ ? Finish::tool_calls : Finish::stop;
    if (!stopped && !(parser_ && parser_->done())) delta_.finish = Finish::length;
    delta_.stop_string = completion.stop_string;
    return take();
  }

  const bool is_first_of_prompt;

 private:
  using Kind = ReplyPiece::Kind;

  const ReplyForm& form() const { return *settings_.form; }
  bool is_eos(int32_t id) const { return std::ranges::find(eos_ids_, id) != eos_ids_.end(); }

  void add(std::vector<ReplyPiece> pieces) {
    for (auto& [kind, text] : pieces) {
      // A call's arguments come before whatever follows the call.
      if (kind != Kind::arguments) emit(Kind::arguments, arguments_filter_.finish());
      switch (kind) {
        case Kind::reasoning:
          emit(kind, std::move(text));
          break;
        case Kind::content:
          emit(kind, content_filter_.push(std::move(text)));
          break;
        case Kind::call:
          begin_call(std::move(text));
          break;
        case Kind::arguments:
          emit(kind, arguments_filter_.push(std::move(text)));
          break;
      }
    }
  }

  void begin_call(std::string name) {
    arguments_filter_ = SetFilter(std::ranges::find(form().tools, name, &Tool::name)->parameters);
    // Mistral's templates take back no id but one of nine letters and digits.
    std::string id = is_mistrals(form().call_syntax) ? random_id("", 9) : random_id("call_");
    delta_.events.push_back({{Kind::call, std::move(name)}, std::move(id)});
    has_calls_ = true;
  }

  void emit(Kind kind, std::string text) {
    if (!text.empty()) delta_.events.push_back({{kind, std::move(text)}});
  }

  Delta take() {
    std::ranges::move(tokens_.take(), std::back_inserter(delta_.logprobs));
    return std::exchange(delta_, {.choice = delta_.choice});
  }

  ChoiceSettings settings_;
  int32_t first_id_;
  std::vector<int32_t> eos_ids_;
  std::optional<ReplyParser> parser_;
  SetFilter content_filter_;
  SetFilter arguments_filter_;
  ReplyTokens tokens_;
  bool has_calls_ = false;
  Delta delta_;
};

Reply::Reply(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {}

Reply::~Reply() = default;

void Reply::add_choice(const shardlm::Request& request, const ChoiceSettings& settings) {
  choices_.push_back(std::make_unique<Choice>(choices_.size(), tokenizer_, request, settings));
  if (choices_.back()->is_first_of_prompt) usage_.prompt_tokens += std::ssize(request.prompt);
  ++unfinished_;
}

void Reply::add_cached(size_t choice, int64_t cached_tokens) {
  // The others may have shared what the first one read.
  if (choices_[choice]->is_first_of_prompt) usage_.cached_tokens += cached_tokens;
}

void Reply::add_prompt(size_t choice, std::vector<ScoredToken> scores) {
  for (const ScoredToken& score : scores)
    usage_.top_logprobs += std::ssize(score.top);
  choices_[choice]->add_prompt(tokenizer_, std::move(scores));
}

Delta Reply::add_token(size_t choice, ScoredToken token, std::string_view text) {
  ++usage_.completion_tokens;
  usage_.top_logprobs += std::ssize(token.top);
  return choices_[choice]->add_token(std::move(token), text);
}

Delta Reply::finish(size_t choice, const Completion& completion) {
  --unfinished_;
  return choices_[choice]->finish(completion);
}

std::string shown_bytes(const Tokenizer& tokenizer, int32_t id) {
  return tokenizer.is_hidden(id) ? tokenizer.decode_with_special_tokens(std::array{id})
                                 : tokenizer.token_bytes(id, /*starts_text=*/false);
}

std::string random_id(std::string_view prefix, size_t length) {
  constexpr std::string_view alphabet =
      "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
  std::random_device entropy;
  std::seed_seq seeds{entropy(), entropy(), entropy(), entropy()};
  std::vector<uint32_t> draws(length);
  seeds.generate(draws.begin(), draws.end());
  std::string id(prefix);
  for (const uint32_t draw : draws)
    id += alphabet[draw % alphabet.size()];
  return id;
}

}  // namespace shardlm::chat
