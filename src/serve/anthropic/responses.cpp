#include "serve/anthropic/responses.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>
#include <vector>

#include "serve/anthropic/signature.h"

namespace shardlm::serve::anthropic {
namespace {

using Kind = ReplyPiece::Kind;

// Anthropic counts each token of a prompt once, and charges for writing to its cache.
Json usage_json(const chat::Usage& usage) {
  return {{"input_tokens", usage.prompt_tokens - usage.cached_tokens},
          {"cache_creation_input_tokens", 0},
          {"cache_read_input_tokens", usage.cached_tokens},
          {"output_tokens", usage.completion_tokens}};
}

// A call that was cut off gets no input, so that no client takes a part of it for the whole.
Json input_of(std::string_view arguments) {
  return Json::accept(arguments) ? parse_json(arguments, "the arguments of the model's call")
                                 : Json::object();
}

struct Block {
  // Reasoning, content or a call.
  Kind kind;
  // For a call, its arguments.
  std::string text;
  std::string call_id;
  std::string tool;
};

class MessageWriter final : public ReplyWriter {
 public:
  MessageWriter(const MessageRequest& asked, std::string model)
      : model_(std::move(model)),
        options_(asked.request.options),
        stream_(asked.stream),
        shows_thoughts_(asked.shows_thoughts) {}

  void begin(const chat::Usage& usage, http::Exchange& exchange) override {
    if (!stream_) return;
    exchange.set_event_style(
        {.keep_alive = [] { return http::event_text(R"({"type": "ping"})", "ping"); },
         .error =
             [](const http::Response& error) { return http::event_text(error.body, "error"); }});
    send("message_start", {{"message", message(usage)}}, exchange);
  }

  void add(chat::Delta delta, http::Exchange& exchange) override {
    for (chat::Event& event : delta.events) {
      if (event.kind == Kind::call) {
        start_block({Kind::call, "", std::move(event.call_id), std::move(event.text)}, exchange);
        continue;
      }
      const bool goes_on = !blocks_.empty() && blocks_.back().kind == event.kind;
      if (event.kind != Kind::arguments && !goes_on) start_block({event.kind}, exchange);
      extend_block(event.text, exchange);
    }
    finish_ = delta.finish;
    // The model may have stop strings of its own.
    if (std::ranges::count(options_.stop_strings, delta.stop_string) > 0) {
      stop_sequence_ = std::move(delta.stop_string);
    }
  }

  void finish(const chat::Usage& usage, http::Exchange& exchange) override {
    if (finish_ != chat::Finish::stop) stop_sequence_.reset();
    const Json ending{{"stop_reason", stop_reason(usage)},
                      {"stop_sequence", stop_sequence_ ? Json(*stop_sequence_) : Json()}};
    if (stream_) {
      stop_block(exchange);
      send("message_delta", {{"delta", ending}, {"usage", usage_json(usage)}}, exchange);
      send("message_stop", Json::object(), exchange);
      exchange.end_events();
      return;
    }
    Json body = message(usage);
    body.update(ending);
    for (const Block& block : blocks_)
      body["content"].push_back(block_json(block));
    exchange.respond(json_response(body));
  }

 private:
  void start_block(Block block, http::Exchange& exchange) {
    stop_block(exchange);
    blocks_.push_back(std::move(block));
    if (!stream_) return;
    Json start = block_json(blocks_.back());
    if (start.contains("signature")) start["signature"] = "";
    send("content_block_start", {{"index", blocks_.size() - 1}, {"content_block", start}},
         exchange);
  }

  void extend_block(const std::string& text, http::Exchange& exchange) {
    Block& block = blocks_.back();
    block.text += text;
    if (block.kind == Kind::content) send_delta("text_delta", "text", text, exchange);
    if (block.kind == Kind::call) send_delta("input_json_delta", "partial_json", text, exchange);
    // Claude Code gives up on a stream that has had only pings for ten minutes.
    if (block.kind == Kind::reasoning) {
      send_delta("thinking_delta", "thinking", shows_thoughts_ ? text : "", exchange);
    }
  }

  void stop_block(http::Exchange& exchange) const {
    if (!stream_ || blocks_.empty()) return;
    if (blocks_.back().kind == Kind::reasoning) {
      send_delta("signature_delta", "signature", signature_of(blocks_.back()), exchange);
    }
    send("content_block_stop", {{"index", blocks_.size() - 1}}, exchange);
  }

  void send_delta(const char* type, const char* key, const std::string& text,
                  http::Exchange& exchange) const {
    if (!stream_) return;
    send("content_block_delta",
         {{"index", blocks_.size() - 1}, {"delta", {{"type", type}, {key, text}}}}, exchange);
  }

  static void send(const char* type, const Json& members, http::Exchange& exchange) {
    Json event{{"type", type}};
    event.update(members);
    exchange.send_event(json_text(event), type);
  }

  std::string signature_of(const Block& thought) const {
    return signature_with(shows_thoughts_ ? "" : thought.text);
  }

  Json block_json(const Block& block) const {
    if (block.kind == Kind::content) return {{"type", "text"}, {"text", block.text}};
    if (block.kind == Kind::reasoning) {
      return {{"type", "thinking"},
              {"thinking", shows_thoughts_ ? block.text : ""},
              {"signature", signature_of(block)}};
    }
    return {{"type", "tool_use"},
            {"id", block.call_id},
            {"name", block.tool},
            {"input", input_of(block.text)}};
  }

  const char* stop_reason(const chat::Usage& usage) const {
    if (finish_ == chat::Finish::tool_calls) return "tool_use";
    if (finish_ == chat::Finish::stop) return stop_sequence_ ? "stop_sequence" : "end_turn";
    return usage.completion_tokens < options_.max_tokens ? "model_context_window_exceeded"
                                                         : "max_tokens";
  }

  // With no content or ending yet.
  Json message(const chat::Usage& usage) const {
    return {{"id", id_},
            {"type", "message"},
            {"role", "assistant"},
            {"model", model_},
            {"content", Json::array()},
            {"stop_reason", nullptr},
            {"stop_sequence", nullptr},
            {"usage", usage_json(usage)}};
  }

  std::string id_ = chat::random_id("msg_");
  std::string model_;
  chat::ReplyOptions options_;
  bool stream_;
  bool shows_thoughts_;
  std::vector<Block> blocks_;
  std::optional<chat::Finish> finish_;
  std::optional<std::string> stop_sequence_;
};

const char* error_type(int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 408:
      return "timeout_error";
    case 413:
      return "request_too_large";
    case 503:
      return "overloaded_error";
    default:
      return status < 500 ? "invalid_request_error" : "api_error";
  }
}

std::string error_message(const chat::Error& error) {
  // Claude Code compacts its history on these words, by as much as the numbers tell.
  if (const auto* too_long = dynamic_cast<const chat::PromptTooLong*>(&error)) {
    return fmt::format("prompt is too long: {} tokens > {} maximum", too_long->prompt_tokens,
                       too_long->limit);
  }
  return error.what();
}

}  // namespace

std::shared_ptr<ReplyWriter> writer_for(const MessageRequest& asked, std::string model) {
  return std::make_shared<MessageWriter>(asked, std::move(model));
}

Json error_body(int status, const chat::Error& error) {
  return {{"type", "error"},
          {"error", {{"type", error_type(status)}, {"message", error_message(error)}}}};
}

}  // namespace shardlm::serve::anthropic
