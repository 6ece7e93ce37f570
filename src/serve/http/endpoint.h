// An HTTP/1.1 server on one thread of its own. Nothing outside this folder sees Boost.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/integers.h"
#include "serve/http/exchange.h"
#include "serve/http/message.h"

namespace shardlm::http {

struct Limits {
  size_t connections = 512;
  size_t head_bytes = 32 * size_t{1024};
  size_t body_bytes = 8 * mebibyte;
  // How many bodies of more than this size, or of an unknown one, are in memory at a time.
  size_t large_body_bytes = mebibyte / 4;
  size_t large_bodies = 64;
  // Of events that a client has not read.
  size_t backlog_bytes = 16 * mebibyte;

  // Between requests.
  std::chrono::milliseconds idle_time{30'000};
  std::chrono::milliseconds head_time{10'000};
  std::chrono::milliseconds body_time{30'000};
  // For each 256 KiB of a response.
  std::chrono::milliseconds write_time{30'000};
  // A stream of events that has been silent for so long gets a comment.
  std::chrono::milliseconds silence{2'000};
  // When the server closes, what has not been sent by then ends with an error.
  std::chrono::milliseconds closing_time{20'000};
};

// Its functions run on the server's thread, so they must not wait.
class Handler {
 public:
  virtual ~Handler() = default;

  // Sees a request without its body. If it answers, the body is never read.
  virtual std::optional<Response> screen(const Request& head) = 0;
  virtual void handle(Request request, std::shared_ptr<Exchange> exchange) = 0;

  // Hears of each request once, after its last byte was sent or its client has gone.
  virtual void record(const Outcome& outcome) = 0;

  // What every response to this request carries.
  virtual Headers common_headers(const Request& head) const = 0;
  // Words the server's own refusals. The path is empty if it has not been read.
  virtual Response refusal(std::string_view path, int status, const std::string& message) const = 0;
};

class Endpoint {
 public:
  // Takes the address, or throws InputError. Port 0 is any free one.
  Endpoint(const std::string& host, int port, Limits limits = {});
  ~Endpoint();

  // "127.0.0.1:8000" or "[::1]:8000"
  const std::string& address() const;
  int port() const;
  bool is_loopback() const;

  // The handler must last until close().
  void start(Handler& handler);

  // Takes no more requests, and returns when those under way have been answered, if only
  // with an error, or their clients have stopped reading.
  void close();

  // From any thread, after start(). Takes no more requests, and answers those under way with a 503
  // or a last event. Waits a second at most for that to be sent.
  void abandon(const std::string& message);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace shardlm::http
