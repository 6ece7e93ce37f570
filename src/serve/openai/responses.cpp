#include "serve/openai/responses.h"

#include <fmt/format.h>
#include <algorithm>
#include <chrono>
#include <ctime>
#include <iterator>
#include <nlohmann/json.hpp>
#include <span>
#include <utility>

#include "text/utf8.h"

namespace shardlm::serve::openai {
namespace {

using chat::PlacedToken;

// JSON has no infinity. This is OpenAI's stand-in.
float finite(float logprob) {
  constexpr float least = -9999;
  return logprob > least ? logprob : least;
}

// Part of a character is spelled as OpenAI does it: bytes:\xf0\x9f
std::string name_of(const std::string& bytes) {
  if (valid_utf8_size(bytes) == bytes.size()) return bytes;
  std::string name = "bytes:";
  for (const unsigned char byte : bytes)
    name += fmt::format("\\x{:02x}", byte);
  return name;
}

Json chat_entry(const Tokenizer& tokenizer, int32_t id, float logprob) {
  const std::string bytes = chat::shown_bytes(tokenizer, id);
  return {{"token", name_of(bytes)},
          {"logprob", finite(logprob)},
          {"bytes", std::vector<unsigned char>(bytes.begin(), bytes.end())}};
}

Json chat_logprobs(const Tokenizer& tokenizer, std::span<const PlacedToken> tokens) {
  Json content = Json::array();
  for (const PlacedToken& token : tokens) {
    Json top = Json::array();
    for (const auto [id, logprob] : token.scored.top) {
      top.push_back(chat_entry(tokenizer, id, logprob));
    }
    content.push_back(chat_entry(tokenizer, token.scored.id, token.scored.logprob));
    content.back()["top_logprobs"] = std::move(top);
  }
  return {{"content", std::move(content)}, {"refusal", nullptr}};
}

Json completion_logprobs(const Tokenizer& tokenizer, std::span<const PlacedToken> tokens) {
  Json names = Json::array();
  Json logprobs = Json::array();
  Json tops = Json::array();
  Json offsets = Json::array();
  for (const auto& [scored, offset, is_scored] : tokens) {
    const std::string name = name_of(chat::shown_bytes(tokenizer, scored.id));
    names.push_back(name);
    offsets.push_back(offset);
    logprobs.push_back(is_scored ? Json(finite(scored.logprob)) : Json());
    Json& top = tops.emplace_back();
    if (!is_scored) continue;
    // Of tokens with one name, the likeliest stays. The chosen one is always there.
    for (const auto [id, logprob] : scored.top) {
      top.emplace(name_of(chat::shown_bytes(tokenizer, id)), finite(logprob));
    }
    top.emplace(name, finite(scored.logprob));
  }
  return {{"tokens", std::move(names)},
          {"token_logprobs", std::move(logprobs)},
          {"top_logprobs", std::move(tops)},
          {"text_offset", std::move(offsets)}};
}

// What has come of a choice, and has not been written yet.
struct Unwritten {
  struct Call {
    int index = 0;
    // Both are empty if its start has been written.
    std::string id;
    std::string name;
    std::string arguments;
  };

  std::string reasoning;
  std::string content;
  std::vector<Call> calls;
  int call_count = 0;
  std::vector<PlacedToken> tokens;
  std::optional<chat::Finish> finish;
  bool has_begun = false;

  void add(chat::Delta delta) {
    for (chat::Event& event : delta.events) {
      switch (event.kind) {
        case ReplyPiece::Kind::reasoning:
          reasoning += event.text;
          break;
        case ReplyPiece::Kind::content:
          content += event.text;
          break;
        case ReplyPiece::Kind::call:
          calls.push_back({call_count++, std::move(event.call_id), std::move(event.text)});
          break;
        case ReplyPiece::Kind::arguments:
          if (calls.empty()) calls.push_back({.index = call_count - 1});
          calls.back().arguments += event.text;
          break;
      }
    }
    std::ranges::move(delta.logprobs, std::back_inserter(tokens));
    finish = delta.finish;
  }

  Json take_message(bool streamed) {
    Json message = Json::object();
    if (!reasoning.empty()) message["reasoning_content"] = std::exchange(reasoning, {});
    if (!content.empty()) message["content"] = std::exchange(content, {});
    for (Call& call : std::exchange(calls, {})) {
      Json& item = message["tool_calls"].emplace_back();
      if (streamed) item["index"] = call.index;
      if (!call.id.empty()) {
        item["id"] = std::move(call.id);
        item["type"] = "function";
        item["function"]["name"] = std::move(call.name);
      }
      item["function"]["arguments"] = std::move(call.arguments);
    }
    return message;
  }

  Json finish_reason() const {
    if (!finish) return nullptr;
    if (finish == chat::Finish::tool_calls) return "tool_calls";
    return finish == chat::Finish::length ? "length" : "stop";
  }
};

class ChoicesWriter final : public ReplyWriter {
 public:
  ChoicesWriter(const ReplyRequest& asked, std::string model, Tokenizer tokenizer)
      : model_(std::move(model)),
        tokenizer_(std::move(tokenizer)),
        is_chat_(std::holds_alternative<chat::Conversation>(asked.request.input)),
        has_logprobs_(asked.request.options.top_logprobs.has_value()),
        stream_(asked.stream),
        stream_usage_(asked.stream_usage),
        stream_progress_(asked.stream && asked.stream_progress),
        id_(chat::random_id(is_chat_ ? "chatcmpl-" : "cmpl-")) {}

  // In llama.cpp's form.
  void add_progress(size_t choice, PromptProgress progress, http::Exchange& exchange) override {
    if (!stream_progress_) return;
    Json chunk = chunk_of(is_chat_ ? item(choice, "delta", Json::object(), {}, {})
                                   : item(choice, "text", "", {}, {}));
    chunk["prompt_progress"] = {
        {"total", progress.prompt_tokens},
        {"cache", progress.cached_tokens},
        {"processed", progress.read_tokens},
        {"time_ms", (std::chrono::steady_clock::now() - arrival_) / std::chrono::milliseconds(1)}};
    exchange.send_event(json_text(chunk));
  }

  void add(chat::Delta delta, http::Exchange& exchange) override {
    const size_t index = delta.choice;
    if (index >= choices_.size()) choices_.resize(index + 1);
    Unwritten& choice = choices_[index];
    choice.add(std::move(delta));
    if (!stream_) return;
    if (is_chat_) {
      stream_message(index, exchange);
    } else if (!choice.content.empty() || !choice.tokens.empty() || choice.finish) {
      send_chunk(take_whole(index), exchange);
    }
  }

  void finish(const chat::Usage& usage, http::Exchange& exchange) override {
    Json body = envelope();
    // First, as a new member would copy the choices.
    body["usage"] = {{"prompt_tokens", usage.prompt_tokens},
                     {"completion_tokens", usage.completion_tokens},
                     {"total_tokens", usage.prompt_tokens + usage.completion_tokens},
                     {"prompt_tokens_details", {{"cached_tokens", usage.cached_tokens}}}};
    if (stream_) {
      if (stream_usage_) exchange.send_event(json_text(body));
      exchange.send_event("[DONE]");
      exchange.end_events();
      return;
    }
    for (size_t index = 0; index < choices_.size(); ++index)
      body["choices"].push_back(take_whole(index));
    exchange.respond(json_response(body));
  }

 private:
  void stream_message(size_t index, http::Exchange& exchange) {
    Unwritten& choice = choices_[index];
    const auto send = [&](Json delta, Json logprobs, Json reason) {
      send_chunk(item(index, "delta", std::move(delta), std::move(logprobs), std::move(reason)),
                 exchange);
    };
    if (!std::exchange(choice.has_begun, true)) {
      send({{"role", "assistant"}, {"content", ""}}, {}, {});
    }
    Json delta = choice.take_message(/*streamed=*/true);
    if (!delta.empty() || !choice.tokens.empty()) send(std::move(delta), take_logprobs(choice), {});
    if (choice.finish) send(Json::object(), {}, choice.finish_reason());
  }

  Json take_whole(size_t index) {
    Unwritten& choice = choices_[index];
    if (!is_chat_) {
      return item(index, "text", std::exchange(choice.content, {}), take_logprobs(choice),
                  choice.finish_reason());
    }
    Json message{{"role", "assistant"},
                 {"content", choice.calls.empty() ? Json("") : Json()},
                 {"refusal", nullptr}};
    message.update(choice.take_message(/*streamed=*/false));
    return item(index, "message", std::move(message), take_logprobs(choice),
                choice.finish_reason());
  }

  Json take_logprobs(Unwritten& choice) const {
    if (!has_logprobs_) return nullptr;
    const std::vector<PlacedToken> tokens = std::exchange(choice.tokens, {});
    return (is_chat_ ? chat_logprobs : completion_logprobs)(tokenizer_, tokens);
  }

  static Json item(size_t index, const char* key, Json value, Json logprobs, Json reason) {
    return {{"index", index},
            {key, std::move(value)},
            {"logprobs", std::move(logprobs)},
            {"finish_reason", std::move(reason)}};
  }

  Json chunk_of(Json choice) const {
    Json chunk = envelope();
    chunk["choices"].push_back(std::move(choice));
    if (stream_usage_) chunk["usage"] = nullptr;
    return chunk;
  }

  void send_chunk(Json choice, http::Exchange& exchange) const {
    exchange.send_event(json_text(chunk_of(std::move(choice))));
  }

  Json envelope() const {
    const char* chat_object = stream_ ? "chat.completion.chunk" : "chat.completion";
    return {{"id", id_},
            {"object", is_chat_ ? chat_object : "text_completion"},
            {"created", created_s_},
            {"model", model_},
            {"choices", Json::array()}};
  }

  std::string model_;
  Tokenizer tokenizer_;
  bool is_chat_;
  bool has_logprobs_;
  bool stream_;
  bool stream_usage_;
  bool stream_progress_;
  std::string id_;
  int64_t created_s_ = std::time(nullptr);
  std::chrono::steady_clock::time_point arrival_ = std::chrono::steady_clock::now();
  std::vector<Unwritten> choices_;
};

Json error_code(int status, chat::ErrorKind kind) {
  using enum chat::ErrorKind;
  if (kind == missing_field) return "missing_required_parameter";
  if (kind == invalid_type) return "invalid_type";
  if (kind == invalid_value) return "invalid_value";
  if (kind == unsupported) return "unsupported_parameter";
  if (kind == context_too_short) return "context_length_exceeded";
  if (kind == unknown_model) return "model_not_found";
  if (status == 401) return "invalid_api_key";
  return status == 404 ? Json("unknown_url") : Json();
}

}  // namespace

std::shared_ptr<ReplyWriter> writer_for(const ReplyRequest& asked, std::string model,
                                        Tokenizer tokenizer) {
  return std::make_shared<ChoicesWriter>(asked, std::move(model), std::move(tokenizer));
}

Json error_body(int status, const chat::Error& error) {
  std::string message = error.what();
  if (error.kind() == chat::ErrorKind::no_chat_template) {
    message += "; send a prompt to /v1/completions, or serve a model that was tuned for chat";
  }
  return {{"error",
           {{"message", message},
            {"type", status < 500 ? "invalid_request_error" : "server_error"},
            {"param", error.field().empty() ? Json() : Json(error.field())},
            {"code", error_code(status, error.kind())}}}};
}

}  // namespace shardlm::serve::openai
