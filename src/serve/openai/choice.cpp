#include "serve/openai/choice.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>
#include <utility>

#include "serve/openai/logprobs.h"
#include "text/grammar/unique_items.h"
#include "text/reply/reply_parser.h"

namespace shardlm::openai {
namespace {

bool is_eos(const ChoiceSettings& settings, int32_t id) {
  return std::ranges::find(settings.eos_ids, id) != settings.eos_ids.end();
}

bool met_stop_string(const ChoiceSettings& settings, const Completion& completion) {
  return completion.finish_reason == FinishReason::stop && !completion.tokens.empty() &&
         !is_eos(settings, completion.tokens.back());
}

// Passes JSON on as it comes, unless its schema has sets. Then it waits for the end.
class SetFilter {
 public:
  SetFilter() = default;
  // The schema must outlive it.
  explicit SetFilter(std::string_view schema) : schema_(may_ask_for_sets(schema) ? schema : "") {}

  std::string_view push(std::string_view text) {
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

SetFilter content_filter(const ReplyForm& form) {
  return form.content_schema ? SetFilter(*form.content_schema) : SetFilter();
}

class ChatChoice final : public ChoiceWriter {
 public:
  explicit ChatChoice(ChoiceSettings settings)
      : settings_(std::move(settings)),
        parser_(*settings_.form),
        content_filter_(content_filter(*settings_.form)),
        tokens_(settings_.tokenizer, 0) {}

  void add_token(ScoredToken token, std::string_view text) override {
    // The EOS is no part of the message.
    if (settings_.logprobs && !is_eos(settings_, token.id)) tokens_.push(std::move(token), text);
    add(parser_.push(text));
  }

  void finish(const Completion& completion) override {
    ending_ = completion.finish_reason;
    tokens_.finish(met_stop_string(settings_, completion));
    add(parser_.finish(ending_ == FinishReason::stop ? ReplyEnd::chosen : ReplyEnd::cut_off));
    content_ += content_filter_.finish();
    add_arguments(arguments_filter_.finish());
  }

  std::vector<Json> take_deltas() override {
    std::vector<Json> choices;
    if (!std::exchange(has_begun_, true)) {
      choices.push_back(choice("delta", {{"role", "assistant"}, {"content", ""}}, {}, {}));
    }
    Json delta = take_message(/*streamed=*/true);
    const std::vector<PlacedToken> tokens = tokens_.take();
    if (!delta.empty() || !tokens.empty()) {
      choices.push_back(choice("delta", std::move(delta), logprobs(tokens), {}));
    }
    if (ending_) choices.push_back(choice("delta", Json::object(), {}, finish_reason()));
    return choices;
  }

  Json take_whole() override {
    Json message{{"role", "assistant"},
                 {"content", calls_.empty() ? Json("") : Json()},
                 {"refusal", nullptr}};
    message.update(take_message(/*streamed=*/false));
    return choice("message", std::move(message), logprobs(tokens_.take()), finish_reason());
  }

 private:
  // A call, or what has come of it since the last delta.
  struct Call {
    int index = 0;
    std::optional<std::string> name;
    std::string arguments;
  };

  void add(const std::vector<ReplyPiece>& pieces) {
    for (const auto& [kind, text] : pieces) {
      switch (kind) {
        case ReplyPiece::Kind::reasoning:
          reasoning_ += text;
          break;
        case ReplyPiece::Kind::content:
          content_ += content_filter_.push(text);
          break;
        case ReplyPiece::Kind::call:
          add_arguments(arguments_filter_.finish());
          arguments_filter_ =
              SetFilter(std::ranges::find(settings_.form->tools, text, &Tool::name)->parameters);
          calls_.push_back({.index = call_count_++, .name = text});
          break;
        case ReplyPiece::Kind::arguments:
          add_arguments(arguments_filter_.push(text));
          break;
      }
    }
  }

  void add_arguments(std::string_view text) {
    if (text.empty()) return;
    if (calls_.empty()) calls_.push_back({.index = call_count_ - 1});
    calls_.back().arguments += text;
  }

  Json take_message(bool streamed) {
    Json message = Json::object();
    if (!reasoning_.empty()) message["reasoning_content"] = std::exchange(reasoning_, {});
    if (!content_.empty()) message["content"] = std::exchange(content_, {});
    for (Call& call : std::exchange(calls_, {})) {
      Json& item = message["tool_calls"].emplace_back();
      if (streamed) item["index"] = call.index;
      if (call.name) {
        // Mistral's templates take back no id but one of nine letters and digits.
        item["id"] =
            is_mistrals(settings_.form->call_syntax) ? random_id("", 9) : random_id("call_");
        item["type"] = "function";
        item["function"]["name"] = *call.name;
      }
      item["function"]["arguments"] = std::move(call.arguments);
    }
    return message;
  }

  Json logprobs(std::span<const PlacedToken> tokens) const {
    return settings_.logprobs ? chat_logprobs(settings_.tokenizer, tokens) : Json();
  }

  const char* finish_reason() const {
    if (ending_ == FinishReason::length && !parser_.done()) return "length";
    return call_count_ > 0 ? "tool_calls" : "stop";
  }

  Json choice(const char* key, Json message, Json logprobs, Json reason) const {
    return {{"index", settings_.index},
            {key, std::move(message)},
            {"logprobs", std::move(logprobs)},
            {"finish_reason", std::move(reason)}};
  }

  ChoiceSettings settings_;
  ReplyParser parser_;
  SetFilter content_filter_;
  SetFilter arguments_filter_;
  ReplyTokens tokens_;
  std::string reasoning_;
  std::string content_;
  std::vector<Call> calls_;
  int call_count_ = 0;
  bool has_begun_ = false;
  std::optional<FinishReason> ending_;
};

class CompletionChoice final : public ChoiceWriter {
 public:
  CompletionChoice(ChoiceSettings settings, std::shared_ptr<const PromptText> prompt)
      : settings_(std::move(settings)),
        prompt_(std::move(prompt)),
        text_(prompt_->echo ? prompt_->text : ""),
        filter_(content_filter(*settings_.form)),
        reply_tokens_(settings_.tokenizer, count_characters(prompt_->text)) {}

  void add_prompt(const std::vector<ScoredToken>& scores) override {
    prompt_tokens_ = place_prompt(settings_.tokenizer, prompt_->text, prompt_->first_id, scores);
  }

  void add_token(ScoredToken token, std::string_view text) override {
    if (settings_.logprobs) reply_tokens_.push(std::move(token), text);
    text_ += filter_.push(text);
  }

  void finish(const Completion& completion) override {
    text_ += filter_.finish();
    reply_tokens_.finish(met_stop_string(settings_, completion));
    finish_reason_ = completion.finish_reason == FinishReason::length ? "length" : "stop";
  }

  std::vector<Json> take_deltas() override {
    const std::vector<PlacedToken> tokens = take_tokens();
    std::vector<Json> choices;
    if (!text_.empty() || !tokens.empty() || finish_reason_) choices.push_back(choice(tokens));
    return choices;
  }

  Json take_whole() override { return choice(take_tokens()); }

 private:
  std::vector<PlacedToken> take_tokens() {
    std::vector<PlacedToken> tokens = std::exchange(prompt_tokens_, {});
    std::ranges::move(reply_tokens_.take(), std::back_inserter(tokens));
    return tokens;
  }

  Json choice(std::span<const PlacedToken> tokens) {
    return {{"index", settings_.index},
            {"text", std::exchange(text_, {})},
            {"logprobs",
             settings_.logprobs ? completion_logprobs(settings_.tokenizer, tokens) : Json()},
            {"finish_reason", finish_reason_ ? Json(*finish_reason_) : Json()}};
  }

  ChoiceSettings settings_;
  std::shared_ptr<const PromptText> prompt_;
  std::string text_;
  SetFilter filter_;
  std::vector<PlacedToken> prompt_tokens_;
  ReplyTokens reply_tokens_;
  std::optional<std::string_view> finish_reason_;
};

}  // namespace

std::unique_ptr<ChoiceWriter> make_chat_choice(ChoiceSettings settings) {
  return std::make_unique<ChatChoice>(std::move(settings));
}

std::unique_ptr<ChoiceWriter> make_completion_choice(ChoiceSettings settings,
                                                     std::shared_ptr<const PromptText> prompt) {
  return std::make_unique<CompletionChoice>(std::move(settings), std::move(prompt));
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

}  // namespace shardlm::openai
