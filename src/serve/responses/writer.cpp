#include "serve/responses/writer.h"

#include <atomic>
#include <ctime>
#include <utility>

#include "serve/responses/output.h"

namespace shardlm::serve::responses {
namespace {

std::string event_json(std::string_view type, const Json& fields) {
  Json event{{"type", type}};
  event.update(fields);
  return json_text(event);
}

// `begun` is the response before it has any output.
http::EventStyle event_style(std::shared_ptr<const Json> begun) {
  // Events are numbered as they join the stream, since keep-alives come from another thread.
  const auto numbered = [count = std::make_shared<std::atomic<int64_t>>()](std::string_view json,
                                                                           std::string_view type) {
    json.remove_suffix(1);
    return http::event_text(fmt::format(R"({},"sequence_number":{}}})", json, (*count)++), type);
  };
  const auto event = [numbered](std::string_view type, const Json& fields) {
    return numbered(event_json(type, fields), type);
  };
  http::EventStyle style;
  style.event = numbered;
  // Codex's idle timeout does not count comments.
  style.keep_alive = [event] { return event("keepalive", Json::object()); };
  style.error = [event, begun = std::move(begun)](const http::Response& refusal) {
    Json error = Json::parse(refusal.body).at("error");
    // Clients try again after any code but the first.
    error["code"] = refusal.status == 400 ? "invalid_prompt" : "server_error";
    Json failed = *begun;
    failed["status"] = "failed";
    failed["error"] = {{"code", error["code"]}, {"message", error["message"]}};
    // The reference has an error's fields in the event. OpenAI's packages look for them in `error`.
    Json fields = failed["error"];
    fields.update({{"param", error["param"]}, {"error", error}});
    const std::string first = event("error", fields);
    return first + event("response.failed", {{"response", std::move(failed)}});
  };
  return style;
}

Json begun_response(const std::string& id, const std::string& model, const Json& settings) {
  Json response{{"id", id},
                {"object", "response"},
                {"created_at", std::time(nullptr)},
                {"completed_at", nullptr},
                {"status", "in_progress"},
                {"error", nullptr},
                {"incomplete_details", nullptr},
                {"model", model},
                {"output", Json::array()},
                {"usage", nullptr}};
  response.update(settings);
  return response;
}

class ResponseWriter final : public ReplyWriter {
 public:
  ResponseWriter(ResponseRequest& asked, const std::string& model, Store& store)
      : store_(store),
        stream_(asked.stream),
        cache_salt_(asked.request.options.cache_salt),
        conversation_(std::move(asked.conversation)),
        begun_(std::make_shared<const Json>(begun_response(id_, model, asked.settings))),
        output_(id_, std::move(asked.form)) {}

  void begin(const chat::Usage& /*usage*/, http::Exchange& exchange) override {
    if (!stream_) return;
    exchange.set_event_style(event_style(begun_));
    for (const char* type : {"response.created", "response.in_progress"})
      sender(exchange)(type, {{"response", *begun_}});
  }

  void add(chat::Delta delta, http::Exchange& exchange) override {
    // A token that yields nothing yet counts with the next that does.
    if (!delta.finish) ++unassigned_tokens_;
    for (const chat::Event& event : delta.events) {
      const int64_t tokens = std::exchange(unassigned_tokens_, 0);
      if (event.kind == ReplyPiece::Kind::reasoning) reasoning_tokens_ += tokens;
      output_.add(event, sender(exchange));
    }
    is_cut_off_ = delta.finish == chat::Finish::length;
  }

  void finish(const chat::Usage& usage, http::Exchange& exchange) override {
    const std::string status = is_cut_off_ ? "incomplete" : "completed";
    output_.finish(status, sender(exchange));
    Json response = *begun_;
    response["status"] = status;
    if (is_cut_off_) {
      response["incomplete_details"] = {{"reason", "max_output_tokens"}};
    } else {
      response["completed_at"] = std::time(nullptr);
    }
    response["output"] = output_.items();
    response["usage"] = {{"input_tokens", usage.prompt_tokens},
                         {"input_tokens_details", {{"cached_tokens", usage.cached_tokens}}},
                         {"output_tokens", usage.completion_tokens},
                         {"output_tokens_details", {{"reasoning_tokens", reasoning_tokens_}}},
                         {"total_tokens", usage.prompt_tokens + usage.completion_tokens}};
    // First, as the client may go on from it at once.
    if (conversation_) keep(response, std::move(*conversation_));
    if (stream_) {
      sender(exchange)("response." + status, {{"response", std::move(response)}});
      exchange.end_events();
    } else {
      exchange.respond(json_response(response));
    }
  }

 private:
  OutputBuilder::Send sender(http::Exchange& exchange) const {
    return [&exchange, stream = stream_](std::string_view type, const Json& fields) {
      if (stream) exchange.send_event(event_json(type, fields), type);
    };
  }

  void keep(const Json& response, Json conversation) {
    StoredResponse stored{.id = id_, .cache_salt = cache_salt_, .body = json_text(response)};
    for (const Json& item : output_.items()) {
      stored.output.emplace(item["id"].get<std::string>(), json_text(item));
      conversation.push_back(item);
    }
    stored.conversation = json_text(conversation);
    store_.add(std::move(stored));
  }

  Store& store_;
  bool stream_;
  std::string cache_salt_;
  std::optional<Json> conversation_;
  std::string id_ = new_response_id();
  std::shared_ptr<const Json> begun_;
  OutputBuilder output_;
  int64_t reasoning_tokens_ = 0;
  int64_t unassigned_tokens_ = 0;
  bool is_cut_off_ = false;
};

}  // namespace

std::shared_ptr<ReplyWriter> writer_for(ResponseRequest& asked, const std::string& model,
                                        Store& store) {
  return std::make_shared<ResponseWriter>(asked, model, store);
}

}  // namespace shardlm::serve::responses
