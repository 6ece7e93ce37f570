#include "serve/openai/answer.h"

#include <ctime>
#include <nlohmann/json.hpp>
#include <utility>

#include "serve/openai/error.h"
#include "text/grammar/grammar.h"

namespace shardlm::openai {
namespace {

class Answer {
 public:
  Answer(AnswerPlan plan, std::shared_ptr<http::Exchange> exchange)
      : plan_(std::move(plan)),
        exchange_(std::move(exchange)),
        id_(random_id(plan_.route == Route::chat ? "chatcmpl-" : "cmpl-")),
        unfinished_(plan_.choices.size()),
        tally_{.prompt_tokens = plan_.prompt_tokens} {}

  // Runs one of the functions below, unless there is no one left to tell.
  template <class Step>
  void attempt(Step& step) {
    if (has_failed_ || exchange_->closed()) return;
    try {
      step(*this);
    } catch (const std::exception& error) {
      fail(error_response(error));
    }
  }

  void count_cached(size_t index, int64_t cached_tokens) {
    // The others may have shared what the first one read.
    if (index % plan_.choices_per_prompt == 0) tally_.cached_tokens += cached_tokens;
    exchange_->set_tally(tally_);
  }

  void add_prompt(size_t index, const std::vector<ScoredToken>& scores) {
    for (const ScoredToken& score : scores)
      count_logprobs(score);
    plan_.choices[index]->add_prompt(scores);
  }

  void add_token(size_t index, ScoredToken token, std::string_view text) {
    ++tally_.completion_tokens;
    exchange_->set_tally(tally_);
    count_logprobs(token);
    plan_.choices[index]->add_token(std::move(token), text);
    send_deltas(index);
  }

  void finish(size_t index, const Completion& completion) {
    plan_.choices[index]->finish(completion);
    send_deltas(index);
    if (--unfinished_ > 0) return;
    if (plan_.stream) {
      end_stream();
    } else {
      send_whole();
    }
  }

  // The end of the exchange cancels the other choices.
  void fail(http::Response error) {
    has_failed_ = true;
    if (plan_.stream) exchange_->start_events();
    exchange_->fail(std::move(error));
  }

 private:
  void count_logprobs(const ScoredToken& token) {
    logprobs_ += std::ssize(token.top);
    if (plan_.stream || logprobs_ <= max_whole_logprobs) return;
    throw InputError(
        "the response would hold more than {} log-probabilities, the limit; ask for fewer at a "
        "time, or for a stream",
        max_whole_logprobs);
  }

  const char* object() const {
    if (plan_.route == Route::completions) return "text_completion";
    return plan_.stream ? "chat.completion.chunk" : "chat.completion";
  }

  Json envelope() const {
    return {{"id", id_},
            {"object", object()},
            {"created", created_s_},
            {"model", plan_.model},
            {"choices", Json::array()}};
  }

  Json usage() const {
    return {{"prompt_tokens", plan_.prompt_tokens},
            {"completion_tokens", tally_.completion_tokens},
            {"total_tokens", plan_.prompt_tokens + tally_.completion_tokens},
            {"prompt_tokens_details", {{"cached_tokens", tally_.cached_tokens}}}};
  }

  void send_deltas(size_t index) {
    if (!plan_.stream) return;
    for (Json& choice : plan_.choices[index]->take_deltas()) {
      Json chunk = envelope();
      chunk["choices"].push_back(std::move(choice));
      if (plan_.stream_usage) chunk["usage"] = nullptr;
      exchange_->send_event(json_text(chunk));
    }
  }

  void end_stream() {
    if (plan_.stream_usage) {
      Json chunk = envelope();
      chunk["usage"] = usage();
      exchange_->send_event(json_text(chunk));
    }
    exchange_->send_event("[DONE]");
    exchange_->end_events();
  }

  void send_whole() {
    Json body = envelope();
    // First, as a new member would copy the choices.
    body["usage"] = usage();
    for (const auto& choice : plan_.choices)
      body["choices"].push_back(choice->take_whole());
    exchange_->respond(json_response(body));
  }

  AnswerPlan plan_;
  std::shared_ptr<http::Exchange> exchange_;
  std::string id_;
  int64_t created_s_ = std::time(nullptr);
  size_t unfinished_;
  http::Tally tally_;
  int64_t logprobs_ = 0;
  bool has_failed_ = false;
};

}  // namespace

Listener answer_with(AnswerPlan plan, std::shared_ptr<http::Exchange> exchange, WorkQueue& writer) {
  const auto shared = std::make_shared<Answer>(std::move(plan), std::move(exchange));
  const auto later = [shared, &writer](auto step) {
    writer.post([shared, step = std::move(step)]() mutable { shared->attempt(step); });
  };

  Listener listener;
  listener.on_read = [later](size_t index, int64_t cached_tokens) {
    later([=](Answer& answer) { answer.count_cached(index, cached_tokens); });
  };
  listener.on_prompt = [later](size_t index, std::vector<ScoredToken> scores) {
    later(
        [index, scores = std::move(scores)](Answer& answer) { answer.add_prompt(index, scores); });
  };
  listener.on_token = [later](size_t index, const ScoredToken& token, std::string_view text) {
    later([index, token = token, text = std::string(text)](Answer& answer) mutable {
      answer.add_token(index, std::move(token), text);
    });
  };
  listener.on_finish = [later](size_t index, Completion completion) {
    later([index, completion = std::move(completion)](Answer& answer) {
      answer.finish(index, completion);
    });
  };
  listener.on_error = [later](size_t /*index*/, const std::string& message) {
    // Clients retry after a 500, which would not help a schema.
    const int status = is_schema_error(message) ? 400 : 500;
    later([=](Answer& answer) { answer.fail(error_response(message, {.status = status})); });
  };
  return listener;
}

}  // namespace shardlm::openai
