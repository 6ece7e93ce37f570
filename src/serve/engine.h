// Runs a server's requests on a Runner, in one batch that they join and leave between steps.
// One thread calls run(). Everything else is safe from any thread, and never waits for a step.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "serve/runner.h"

namespace shardlm {

// The queue is full, or the engine is stopping. The same request may do well later.
class Unavailable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Dropping it cancels what is left of the requests that it was given for. Their listener may still
// hear of the step under way, so it must own what it uses.
using Ticket = std::shared_ptr<void>;

class Engine {
 public:
  // The most requests, running and waiting. Each choice of each prompt is one.
  static constexpr int64_t max_open_requests = 1024;

  explicit Engine(Runner& runner);
  ~Engine();

  // Takes all the requests or none, and throws InputError for one that cannot run, or Unavailable.
  // They share the batch with those of other calls as one group.
  // The listener is called on run()'s thread, and must neither block nor throw.
  [[nodiscard]] Ticket submit(std::vector<Request> requests, Listener listener);

  // Refuses new requests from now on.
  void drain();
  bool is_draining() const;

  // Returns once drained, with no request left and every prefix saved, and releases the other
  // ranks. If it throws, every open request has had its on_error.
  void run();

  const Runner& runner() const;
  const EngineInfo& info() const { return runner().info(); }

  // For the metrics. An invalid request asked for a reply, and was turned away before submit().
  void count_response(std::string_view route, int status, bool was_invalid);

  // In Prometheus's text format, version 0.0.4.
  std::string metrics() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace shardlm
