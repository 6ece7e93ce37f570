#include "serve/backend.h"

#include <utility>

#include "formats/chat_template_file.h"
#include "formats/json/json_object.h"

namespace shardlm::serve {
namespace {

constexpr size_t small_schema_bytes = 4096;
// In a response that is not streamed, since all of it is held in memory.
constexpr int64_t max_whole_logprobs = int64_t{1} << 20;

// One request's way from the engine to its client. Once it is submitted, one thread has it.
struct Delivery {
  const Protocol& protocol;
  const std::shared_ptr<http::Exchange> exchange;
  const std::shared_ptr<chat::Reply> reply;
  const std::shared_ptr<ReplyWriter> writer;
  const bool stream;
  bool has_failed = false;

  // Unless there is no one left to tell.
  template <class Step>
  void attempt(Step& step) {
    if (has_failed || exchange->closed()) return;
    try {
      step(*this);
    } catch (const std::exception& error) {
      fail(protocol.refusal(error));
    }
  }

  void count() const {
    const chat::Usage& usage = reply->usage();
    exchange->set_usage({usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens});
    if (stream || usage.top_logprobs <= max_whole_logprobs) return;
    throw InputError(
        "the response would hold more than {} log-probabilities, the limit; ask for fewer at a "
        "time, or for a stream",
        max_whole_logprobs);
  }

  void send(chat::Delta delta) const {
    count();
    writer->add(std::move(delta), *exchange);
    if (reply->is_finished()) writer->finish(reply->usage(), *exchange);
  }

  // The end of the exchange cancels the other choices.
  void fail(http::Response error) {
    has_failed = true;
    if (stream) exchange->start_events();
    exchange->fail(std::move(error));
  }
};

// It only posts to `queue`, which has one thread, so that no step waits for JSON.
Listener listener_for(const std::shared_ptr<Delivery>& delivery, WorkQueue& queue) {
  const auto later = [delivery, &queue](auto step) {
    queue.post([delivery, step = std::move(step)]() mutable { delivery->attempt(step); });
  };
  Listener listener;
  listener.on_read = [later](size_t choice, int64_t cached_tokens) {
    later([=](const Delivery& to) {
      to.reply->add_cached(choice, cached_tokens);
      to.count();
    });
  };
  listener.on_prompt = [later](size_t choice, std::vector<ScoredToken> scores) {
    later([choice, scores = std::move(scores)](const Delivery& to) mutable {
      to.reply->add_prompt(choice, std::move(scores));
      to.count();
    });
  };
  listener.on_token = [later](size_t choice, const ScoredToken& token, std::string_view text) {
    later([choice, token = token, text = std::string(text)](const Delivery& to) mutable {
      to.send(to.reply->add_token(choice, std::move(token), text));
    });
  };
  listener.on_finish = [later](size_t choice, Completion completion) {
    later([choice, completion = std::move(completion)](const Delivery& to) {
      to.send(to.reply->finish(choice, completion));
    });
  };
  listener.on_error = [later](size_t /*choice*/, const std::string& message) {
    // Clients retry after a 500, which would not help a schema.
    const int status = is_schema_error(message) ? 400 : 500;
    later([=](Delivery& to) { to.fail(to.protocol.refusal(status, message)); });
  };
  return listener;
}

void submit(Engine& engine, std::vector<Request> requests,
            const std::shared_ptr<Delivery>& delivery, WorkQueue& queue) {
  const http::Usage usage{.prompt_tokens = delivery->reply->usage().prompt_tokens};
  delivery->writer->begin(delivery->reply->usage(), *delivery->exchange);
  delivery->exchange->hold(engine.submit(std::move(requests), listener_for(delivery, queue)));
  delivery->exchange->set_usage(usage);
  if (delivery->stream) delivery->exchange->start_events();
}

std::optional<std::string> template_source(const TextFiles& files) {
  const auto file = files.find_template();
  return file ? std::optional(read_chat_template(*file)) : std::nullopt;
}

}  // namespace

Backend::Backend(Engine& running, ServedModel served)
    : engine(running),
      model(std::move(served)),
      service(model.text, model.tokenizer, engine.info().vocabulary, engine.info().context),
      tokenizer_settings(model.text.settings_folder),
      chat_template(template_source(model.text)),
      compilers_(small_schema_bytes) {}

const std::string& Backend::find_model(std::string_view name) const {
  if (name.empty() || name == model.name) return model.name;
  throw chat::Error(fmt::format(R"(the model "{}" does not exist; this server has "{}")",
                                printable(name), model.name),
                    chat::ErrorKind::unknown_model, "model");
}

void Backend::generate(const RouteCall& call, const chat::Request& request, bool stream,
                       std::shared_ptr<ReplyWriter> writer) {
  find_model(request.model);
  chat::Job job = service.prepare(request);
  const auto delivery = std::make_shared<Delivery>(call.protocol, call.exchange, job.reply,
                                                   std::move(writer), stream);
  WorkQueue& queue = request.options.top_logprobs ? logprob_writer_ : writer_;
  if (!job.form->needs_grammar()) {
    submit(engine, std::move(job.requests), delivery, queue);
    return;
  }
  size_t bytes = job.form->content_schema ? job.form->content_schema->size() : 0;
  for (const Tool& tool : job.form->tools)
    bytes += tool.parameters.size();
  compilers_.post(bytes, [this, job = std::move(job), delivery, &queue]() mutable {
    if (delivery->exchange->closed()) return;
    try {
      service.compile_grammar(job);
      submit(engine, std::move(job.requests), delivery, queue);
    } catch (const std::exception& error) {
      delivery->exchange->respond(delivery->protocol.refusal(error));
    }
  });
}

}  // namespace shardlm::serve
