#include "serve/server.h"

#include <mutex>
#include <set>
#include <utility>

#include "serve/anthropic/routes.h"
#include "serve/backend.h"
#include "serve/engine.h"
#include "serve/http/endpoint.h"
#include "serve/log_writer.h"
#include "serve/openai/routes.h"
#include "serve/responses/routes.h"
#include "serve/router.h"
#include "serve/work_queue.h"

namespace shardlm {
namespace {

constexpr size_t small_body_bytes = 16 * size_t{1024};

std::vector<serve::Protocol> protocols() {
  return {
      serve::openai::protocol(),
      serve::responses::protocol(),
      serve::anthropic::protocol(),
  };
}

struct CloseEndpoint {
  void operator()(http::Endpoint* endpoint) const { endpoint->close(); }
};

// Whoever ends the process knows nothing of what its first thread has made.
struct OpenEndpoints {
  std::mutex mutex;
  std::set<http::Endpoint*> all;
};

OpenEndpoints& open_endpoints() {
  static OpenEndpoints endpoints;
  return endpoints;
}

}  // namespace

class Server::State {
 public:
  explicit State(ServerSettings settings)
      : log(std::move(settings.log)),
        endpoint(settings.host, settings.port),
        router(protocols(),
               http::Access({.api_key = std::move(settings.api_key),
                             .allowed_origins = std::move(settings.allowed_origins),
                             .host = settings.host,
                             .port = endpoint.port(),
                             .loopback = endpoint.is_loopback()}),
               log) {
    endpoint.start(router);
    const std::scoped_lock lock(open_endpoints().mutex);
    open_endpoints().all.insert(&endpoint);
  }

  ~State() {
    endpoint.close();
    const std::scoped_lock lock(open_endpoints().mutex);
    open_endpoints().all.erase(&endpoint);
  }

  LogWriter log;
  http::Endpoint endpoint;
  serve::Router router;
};

Server::Server(ServerSettings settings) : state_(std::make_unique<State>(std::move(settings))) {}

Server::~Server() = default;

std::string Server::url() const {
  return "http://" + state_->endpoint.address();
}

bool Server::is_exposed() const {
  return !state_->endpoint.is_loopback();
}

void Server::log(std::string_view line) {
  state_->log.add(line);
}

void Server::serve(Engine& engine, std::span<const ServedModel> models,
                   const std::function<void()>& on_ready) {
  // Each of these uses those before it, and so has to end first.
  serve::Backend backend(engine, models);
  SizedQueues readers(small_body_bytes);
  const std::unique_ptr<http::Endpoint, CloseEndpoint> open(&state_->endpoint);

  state_->router.open(backend, readers);
  on_ready();
  engine.run();
}

void fail_open_requests(const std::string& reason) {
  const std::scoped_lock lock(open_endpoints().mutex);
  for (http::Endpoint* endpoint : open_endpoints().all) {
    endpoint->abandon("the server is ending: " + reason);
  }
}

}  // namespace shardlm
