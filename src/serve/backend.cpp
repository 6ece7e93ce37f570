#include "serve/backend.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>
#include <utility>

#include "formats/chat_template_file.h"
#include "formats/json/json_object.h"

namespace shardlm::serve {
namespace {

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
  listener.on_progress = [later](size_t choice, PromptProgress progress) {
    later([=](const Delivery& to) { to.writer->add_progress(choice, progress, *to.exchange); });
  };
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

std::deque<Model> open_models(std::span<const ServedModel> served, const EngineInfo& engine) {
  std::deque<Model> models;
  for (const ServedModel& model : served) {
    models.emplace_back(model, static_cast<AdapterId>(models.size()), engine);
  }
  return models;
}

}  // namespace

Model::Model(const ServedModel& served, AdapterId id, const EngineInfo& engine)
    : ServedModel(served),
      adapter(id),
      service(text, tokenizer, engine.vocabulary, engine.context),
      tokenizer_settings(text.settings_folder),
      chat_template(template_source(text)) {}

Backend::Backend(Engine& running, std::span<const ServedModel> served)
    : engine(running), models(open_models(served, engine.info())), compilers_(small_schema_bytes) {}

const Model& Backend::find_model(std::string_view name) const {
  const auto found = name.empty() ? models.begin() : std::ranges::find(models, name, &Model::name);
  if (found != models.end()) return *found;
  throw chat::Error(
      fmt::format(R"(the model "{}" does not exist; this server has "{}")", printable(name),
                  fmt::join(models | std::views::transform(&Model::name), R"(", ")")),
      chat::ErrorKind::unknown_model, "model");
}

size_t Backend::count_tokens(const chat::Request& request) const {
  const auto& conversation = std::get<chat::Conversation>(request.input);
  return find_model(request.model)
      .service.tokenize(conversation, /*add_special_tokens=*/false)
      .size();
}

void Backend::embed(const RouteCall& call, std::vector<Request> requests,
                    std::function<Json(Vectors)> write) {
  // Only the engine's thread touches it.
  struct Gathered {
    Vectors vectors;
    size_t missing = 0;
    http::Usage usage;
  };
  const auto gathered = std::make_shared<Gathered>(Vectors(requests.size()), requests.size());
  for (const Request& request : requests) {
    gathered->usage.prompt_tokens += std::ssize(request.prompt);
  }
  const http::Usage usage = gathered->usage;
  Listener listener;
  listener.on_finish = [this, gathered, exchange = call.exchange, write = std::move(write)](
                           size_t index, Completion completion) {
    gathered->vectors[index] = std::move(completion.embedding);
    gathered->usage.cached_tokens += completion.cached_tokens;
    if (--gathered->missing > 0) return;
    exchange->set_usage(gathered->usage);
    bulk_writer_.post(
        [=] { exchange->respond(json_response(write(std::move(gathered->vectors)))); });
  };
  listener.on_error = [&protocol = call.protocol, exchange = call.exchange](
                          size_t /*index*/, const std::string& message) {
    exchange->fail(protocol.refusal(500, message));
  };
  call.exchange->hold(engine.submit(std::move(requests), std::move(listener)));
  call.exchange->set_usage(usage);
}

void Backend::generate(const RouteCall& call, const chat::Request& request, bool stream,
                       std::shared_ptr<ReplyWriter> writer) {
  const Model& model = find_model(request.model);
  if (model.embedding) {
    throw chat::Error(
        fmt::format("{} was trained to embed, and gives no replies; use /v1/embeddings",
                    model.name),
        chat::ErrorKind::unsupported, "model");
  }
  chat::Job job = model.service.prepare(request);
  for (Request& choice : job.requests) {
    choice.owner.adapter = model.adapter;
    choice.tokenizer = model.tokenizer;
  }
  const auto delivery = std::make_shared<Delivery>(call.protocol, call.exchange, job.reply,
                                                   std::move(writer), stream);
  WorkQueue& queue = request.options.top_logprobs ? bulk_writer_ : writer_;
  if (!job.form->needs_grammar()) {
    submit(engine, std::move(job.requests), delivery, queue);
    return;
  }
  const size_t bytes = job.form->schema_bytes();
  compilers_.post(bytes, [this, &model, job = std::move(job), delivery, &queue]() mutable {
    if (delivery->exchange->closed()) return;
    try {
      model.service.compile_grammar(job);
      submit(engine, std::move(job.requests), delivery, queue);
    } catch (const std::exception& error) {
      delivery->exchange->respond(delivery->protocol.refusal(error));
    }
  });
}

}  // namespace shardlm::serve
