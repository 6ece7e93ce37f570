// Checks who is calling, and sends each request to its route: a protocol's, or one of the server's
// own for the page, health, metrics and ranks.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "serve/http/access.h"
#include "serve/http/endpoint.h"
#include "serve/log_writer.h"
#include "serve/protocol.h"
#include "serve/work_queue.h"

namespace shardlm::serve {

class Router final : public http::Handler {
 public:
  // An error on a path that is under no protocol's routes has the shape of the first one's.
  Router(std::vector<Protocol> protocols, http::Access access, LogWriter& log);

  // Until this is called, the routes that need the model answer 503. The backend and the queues, on
  // which requests are read, must last until the endpoint has closed.
  void open(Backend& backend, SizedQueues& readers);

  std::optional<http::Response> screen(const http::Request& head) override;
  void handle(http::Request request, std::shared_ptr<http::Exchange> exchange) override;
  void record(const http::Outcome& outcome) override;
  http::Headers common_headers(const http::Request& head) const override;
  http::Response refusal(std::string_view path, int status,
                         const std::string& message) const override;

 private:
  struct Match {
    const Protocol& protocol;
    // Null for the page's files too.
    const Route* route;
  };

  Match find(std::string_view path) const;

  std::vector<Protocol> protocols_;
  http::Access access_;
  LogWriter& log_;
  SizedQueues* readers_ = nullptr;
  std::atomic<Backend*> backend_ = nullptr;
};

}  // namespace shardlm::serve
