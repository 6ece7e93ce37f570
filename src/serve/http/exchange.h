// Carries the answer to one request from any thread to its connection.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "serve/http/message.h"

namespace shardlm::http {

// One server-sent event. `data` is one line.
std::string event_text(std::string_view data, std::string_view name = {});

// How a stream's events are written. These are called on any thread, in the order of the events.
struct EventStyle {
  // After a silence.
  std::function<std::string()> keep_alive = [] { return std::string(": waiting\n\n"); };
  // The last of a stream that fails.
  std::function<std::string(const Response&)> error = [](const Response& response) {
    return event_text(response.body);
  };
  // Any other.
  std::function<std::string(std::string_view data, std::string_view name)> event = event_text;
};

// No call waits for the network, and those after close() do nothing.
class Exchange {
 public:
  // `wake` is called when there is something new to take().
  Exchange(std::function<void()> wake, size_t max_backlog_bytes)
      : wake_(std::move(wake)), max_backlog_bytes_(max_backlog_bytes) {}

  void respond(Response response);

  // Answers with server-sent events instead. Those that were sent before this call wait for it.
  void start_events();
  void set_event_style(EventStyle style);
  void send_event(std::string_view data, std::string_view name = {});
  void end_events();

  // Ends an unfinished answer with this response, or with its body as the last event.
  void fail(Response error);

  // It only grows, so one that comes late changes nothing.
  void set_usage(Usage usage);
  std::optional<Usage> usage() const;

  // Keeps `work` alive until the answer has been sent or the client has gone, and no longer.
  void hold(std::shared_ptr<void> work);

  bool closed() const;

  // The rest is for the connection.
  struct Output {
    std::optional<Response> response;
    bool streams = false;
    std::string events;
    bool ended = false;
    // Of the error that the events end with, if they do.
    std::optional<int> error_status;
    // The client left too many events unread.
    bool overflowed = false;
  };

  // `after_silence`, a stream that has nothing new gets a keep-alive.
  Output take(bool after_silence);
  EventStyle event_style() const;
  void close();

 private:
  template <class Change>
  void update(const Change& change);

  mutable std::mutex mutex_;
  // Empty once closed.
  std::function<void()> wake_;
  size_t max_backlog_bytes_;
  bool woken_ = false;
  bool has_failed_ = false;
  EventStyle style_;
  Output output_;
  std::optional<Usage> usage_;
  std::shared_ptr<void> work_;
};

}  // namespace shardlm::http
