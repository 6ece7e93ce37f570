// What the routes use once the model is ready: the chat service on an Engine, with the threads
// that keep grammars and JSON away from its steps.
#pragma once

#include <ctime>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "serve/chat/service.h"
#include "serve/engine.h"
#include "serve/protocol.h"
#include "serve/responses/store.h"
#include "serve/server.h"
#include "serve/work_queue.h"
#include "text/tokenizer/settings.h"

namespace shardlm::serve {

// The base, or one of its adapters.
struct Model : ServedModel {
  Model(const ServedModel& served, AdapterId id, const EngineInfo& engine);

  AdapterId adapter;
  chat::Service service;
  TokenizerSettings tokenizer_settings;
  // Its source.
  std::optional<std::string> chat_template;
};

// Safe to use from several threads.
class Backend {
 public:
  Backend(Engine& running, std::span<const ServedModel> served);

  // The base, for an empty name. Throws chat::Error if there is none.
  const Model& find_model(std::string_view name) const;

  // Of a conversation's prompt.
  size_t count_tokens(const chat::Request& request) const;

  // Throws for a request that is refused at once. Otherwise the writer gets its events later, and
  // an error ends the response. The end of the exchange cancels the request.
  void generate(const RouteCall& call, const chat::Request& request, bool stream,
                std::shared_ptr<ReplyWriter> writer);

  // Likewise for prompts of a model that embeds. `write` makes the response of their vectors.
  using Vectors = std::vector<std::vector<float>>;
  void embed(const RouteCall& call, std::vector<Request> requests,
             std::function<Json(Vectors)> write);

  Engine& engine;
  const std::deque<Model> models;
  const int64_t started_s = std::time(nullptr);
  responses::Store stored_responses;

 private:
  // Log-probabilities and embeddings are a hundred times the JSON, so plain replies do not wait for
  // those.
  WorkQueue writer_{1};
  WorkQueue bulk_writer_{1};
  // Its tasks use all the rest, so it is the first to end.
  SizedQueues compilers_;
};

}  // namespace shardlm::serve
