// What a protocol gives the server: its routes, and the shape of its errors. server.cpp has the
// table of protocols.
#pragma once

#include <exception>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "serve/chat/reply.h"
#include "serve/chat/request.h"
#include "serve/http/exchange.h"

namespace shardlm::serve {

class Backend;
struct Protocol;

// A request that has been let in, on its way to its route.
struct RouteCall {
  Backend& backend;
  const Protocol& protocol;
  std::string_view body;
  // What stood for the NAME in the route's path.
  std::string name;
  std::shared_ptr<http::Exchange> exchange;

  void respond(const Json& json) const;
};

struct Route {
  std::string_view method;
  // If it ends with NAME, any text may stand there.
  std::string_view path;
  // May throw. For a GET it runs on the sockets' thread, and so must not wait.
  void (*answer)(const RouteCall& call);
  // Whether it asks the model for a reply, for the log and the metrics.
  bool generates = false;
};

struct Protocol {
  std::span<const Route> routes;
  Json (*error_body)(int status, const chat::Error& error);

  http::Response refusal(int status, const std::string& message) const;
  // A 4xx for an InputError, 503 if the engine is unavailable, and otherwise 500.
  http::Response refusal(const std::exception& error) const;
};

// Writes a reply's events in a protocol's form, one call at a time.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  // Just before the request is queued, and on another thread than the rest. If it is then refused,
  // these events are dropped. `usage` has the prompt's tokens.
  virtual void begin(const chat::Usage& /*usage*/, http::Exchange& /*exchange*/) {}
  // While a long prompt is read.
  virtual void add_progress(size_t /*choice*/, PromptProgress /*progress*/,
                            http::Exchange& /*exchange*/) {}
  virtual void add(chat::Delta delta, http::Exchange& exchange) = 0;
  // After the last delta of the last choice.
  virtual void finish(const chat::Usage& usage, http::Exchange& exchange) = 0;
};

// On one line. Bytes that are not UTF-8 become U+FFFD.
std::string json_text(const Json& value);

http::Response json_response(const Json& body);

}  // namespace shardlm::serve
