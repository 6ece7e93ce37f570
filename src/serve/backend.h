// What the routes use once the model is ready: the chat service on an Engine, with the threads
// that keep grammars and JSON away from its steps.
#pragma once

#include <ctime>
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

// Safe to use from several threads.
class Backend {
 public:
  Backend(Engine& running, ServedModel served);

  // The served name that a request's stands for. Throws chat::Error if there is none.
  const std::string& find_model(std::string_view name) const;

  // Throws for a request that is refused at once. Otherwise the writer gets its events later, and
  // an error ends the response. The end of the exchange cancels the request.
  void generate(const RouteCall& call, const chat::Request& request, bool stream,
                std::shared_ptr<ReplyWriter> writer);

  Engine& engine;
  const ServedModel model;
  const chat::Service service;
  const TokenizerSettings tokenizer_settings;
  // Its source.
  const std::optional<std::string> chat_template;
  const int64_t started_s = std::time(nullptr);
  responses::Store stored_responses;

 private:
  // Log-probabilities are a hundred times the JSON, so replies without them do not wait for those.
  WorkQueue writer_{1};
  WorkQueue logprob_writer_{1};
  // Its tasks use all the rest, so it is the first to end.
  SizedQueues compilers_;
};

}  // namespace shardlm::serve
