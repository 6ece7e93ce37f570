// Checks who is calling, and sends each request to its route.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "serve/http/access.h"
#include "serve/http/endpoint.h"
#include "serve/log_writer.h"
#include "serve/work_queue.h"

namespace shardlm::openai {

class Service;

class Router final : public http::Handler {
 public:
  Router(http::Access access, LogWriter& log) : access_(std::move(access)), log_(log) {}

  // Until this is called, the routes that need the model answer 503. The service and the queues, on
  // which it reads requests, must last until the endpoint has closed.
  void open(const Service& service, SizedQueues& readers);

  std::optional<http::Response> screen(const http::Request& head) override;
  void handle(http::Request request, std::shared_ptr<http::Exchange> exchange) override;
  void record(const http::Outcome& outcome) override;
  http::Headers common_headers(const http::Request& head) const override;
  http::Response refusal(int status, const std::string& message) const override;

 private:
  http::Access access_;
  LogWriter& log_;
  SizedQueues* readers_ = nullptr;
  std::atomic<const Service*> service_ = nullptr;
};

}  // namespace shardlm::openai
