// Runs a server's requests on a TpDecoder, in one batch that they join and leave between steps.
// One thread calls run(). Everything else is safe from any thread, and never waits for a step.
#pragma once

#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "base/split.h"
#include "infer/request.h"
#include "text/tokenizer/tokenizer.h"

namespace shardlm {

class Speculator;
class TpDecoder;

namespace serve {
class PrefixStore;
}  // namespace serve

// The queue is full, or the engine is stopping. The same request may do well later.
class Unavailable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// What a rank holds: its stage's layers, and its part of each.
struct RankShard {
  Range layers;
  Range query_heads;
  Range kv_heads;
  Range mlp_rows;
  Range vocabulary_rows;
  int64_t weights_bytes = 0;
  // When every page is in use.
  int64_t kv_cache_bytes = 0;
};

struct EngineInfo {
  int64_t vocabulary = 0;
  // The most tokens of a prompt and its reply.
  int64_t context = 0;
  int64_t layers = 0;
  int64_t hidden = 0;
  // "q8"
  std::string weights;
  // "avx2", or a GPU's name.
  std::string device;
  std::vector<RankShard> ranks;
};

// Dropping it cancels what is left of the requests that it was given for. Their listener may still
// hear of the step under way, so it must own what it uses.
using Ticket = std::shared_ptr<void>;

class Engine {
 public:
  // The most requests, running and waiting. Each choice of each prompt is one.
  static constexpr int64_t max_open_requests = 1024;

  // Each may be null.
  struct Helpers {
    Speculator* speculator = nullptr;
    serve::PrefixStore* prefixes = nullptr;
    // Gets lines on the reading of long prompts, and must not wait.
    std::function<void(std::string_view)> log;
  };

  Engine(TpDecoder& decoder, std::optional<Tokenizer> tokenizer, Helpers helpers);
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

  const EngineInfo& info() const;

  // For the metrics. An invalid request asked for a reply, and was turned away before submit().
  void count_response(std::string_view route, int status, bool was_invalid);

  // In Prometheus's text format, version 0.0.4.
  std::string metrics() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace shardlm
