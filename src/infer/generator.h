// Runs requests on a TpDecoder, many at a time; they may come and go between steps. It lives on
// rank 0, while the other ranks loop on `decoder.step()` until finish().
#pragma once

#include <chrono>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "infer/replier.h"
#include "infer/sample/logit_processor.h"
#include "infer/sample/pooler.h"
#include "text/reply/reply_text.h"

namespace shardlm {

// The KV cache that some requests must have, and the most that they could use.
class DemandTally {
 public:
  DemandTally(int64_t context, StepLimits limits) : context_(context), limits_(limits) {}

  // A reply with no max_tokens need only have room to begin, and none needs room for more than
  // `most_needed` tokens.
  void add(const Request& request, int64_t most_needed = std::numeric_limits<int64_t>::max());

  KvDemand demand() const;

 private:
  int64_t context_;
  StepLimits limits_;
  int64_t least_tokens_ = 1;
  // Of the longest, as many as run at a time.
  std::multiset<int64_t> lengths_;
};

class Speculator;

class Generator final : public Replier {
 public:
  // With no speculator, a step gives a reply one token.
  Generator(TpDecoder& decoder, std::optional<Tokenizer> tokenizer,
            Speculator* speculator = nullptr);

  RequestId start(Request request, const Listener& listener, size_t index) override;
  // The same in two parts, for a request that must wait between them.
  RequestId reserve_id() { return next_id_++; }
  void start(RequestId id, Request request, const Listener& listener, size_t index);

  bool cancel(RequestId id) override;

  // Runs one step of the model, unless no request is open.
  void step() override;

  // Ends the steps that are under way in the stages, and starts none.
  void end_steps();

  // Checks the requests, and runs them to their end.
  void generate(std::span<const Request> requests, const Listener& listener);

  // Releases the other ranks.
  void finish();

  // Those that have a place in the batch.
  int64_t running() const;
  int64_t waiting() const { return std::ssize(waiting_) + std::ssize(running_) - running(); }
  bool is_idle() const override { return running_.empty() && waiting_.empty(); }

  TpDecoder& decoder() const { return decoder_; }

 private:
  using Clock = std::chrono::steady_clock;

  struct Job {
    RequestId id;
    Request request;
    const Listener* listener;
    size_t index;
    int64_t max_tokens;
    std::optional<ReplyText> text;
    std::vector<ScoredToken> scored_prompt;
    Pooler pooler;
    Completion completion;
    // As the listener last heard.
    int64_t read_tokens = 0;
    Clock::time_point arrival = Clock::now();
  };
  using Running = std::map<SequenceId, Job>;

  void admit_waiting();
  void admit(Job job);
  static void replay(Job& job, SamplingRules& rules);
  void take_results();
  void report_progress();
  void take_hidden_states();
  void take(const Choice& choice);
  // Returns whether the reply has ended.
  static bool extend_reply(Job& job, const Choice& choice);
  Job remove(Running::iterator entry);

  TpDecoder& decoder_;
  LogitProcessor logits_;
  std::optional<Tokenizer> tokenizer_;
  Speculator* speculator_;
  // By group, and then by age.
  std::map<std::pair<int64_t, RequestId>, Job> waiting_;
  // The scheduler has these. Some may have lost their places to a smaller group, for now.
  Running running_;
  // No request that waits can be admitted before this.
  Clock::time_point next_admission_ = Clock::time_point::max();
  RequestId next_id_ = 0;
};

}  // namespace shardlm
