// What passes between a RemoteRunner and the relay on rank 0. Both ends are one program, so no
// version of this is kept.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "infer/cache/cache_size.h"
#include "serve/runner.h"

namespace shardlm::remote {

struct Start {
  RequestId id = 0;
  // Its tokenizer and grammar do not travel. Rank 0 finds them by its adapter and its form.
  Request request;
  bool has_grammar = false;
};

// To rank 0.
struct Orders {
  std::vector<Start> starts;
  std::vector<RequestId> cancels;
  // The job is to end, and to give up what is open.
  bool finishes = false;
};

// From rank 0, once it has loaded.
struct Greeting {
  EngineInfo info;
  std::vector<RankShard> shards;
  // "2 ranks x 1 thread, avx2, bf16"
  std::string description;
};

// One call of a Listener.
struct Event {
  RequestId id = 0;
  std::optional<PromptProgress> progress;
  std::optional<int64_t> cached_tokens;
  std::optional<std::vector<ScoredToken>> prompt;
  std::optional<ScoredToken> token;
  std::string text;
  std::optional<Completion> completion;
  std::optional<std::string> error;
};

// From rank 0 after each step. It arrives whole or not at all, so a reply's last token never comes
// without its end.
struct Report {
  std::optional<Greeting> greeting;
  std::vector<Event> events;
  RunnerMetrics metrics;
};

// For Orders, Report, ReplyForm and KvDemand.
template <class Message>
std::string encode(const Message& message);
template <class Message>
Message decode(std::string_view bytes);

}  // namespace shardlm::remote
