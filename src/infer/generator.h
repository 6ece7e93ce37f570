// Runs requests to their end on a TpDecoder, many at a time. It lives on rank 0, while the other
// ranks loop on `decoder.step()` until finish().
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "infer/logit_processor.h"
#include "infer/request.h"
#include "text/reply_text.h"

namespace shardlm {

// The KV cache that these requests must have, and the most that they could use.
KvDemand kv_demand(std::span<const Request> requests, int64_t context, StepLimits limits);

class Generator {
 public:
  // `request` is an index into the requests.
  struct Listener {
    // For each token, with the text that it made ready, which may be none.
    std::function<void(size_t request, std::string_view text)> on_token;
    std::function<void(size_t request, Completion completion)> on_finish;
  };

  Generator(TpDecoder& decoder, std::optional<Tokenizer> tokenizer);

  // The first request reuses what it has in common with the last one of the call before, so a
  // conversation is not read again at every turn.
  void generate(std::span<const Request> requests, const Listener& listener);

  // Releases the other ranks.
  void finish();

 private:
  struct Running {
    size_t index;
    const Request& request;
    int64_t max_tokens;
    std::optional<ReplyText> text;
    Completion completion;
  };

  void start(const Request& request, size_t index);
  // Returns whether the request has ended.
  static bool accept(Running& running, const Choice& choice, const Listener& listener);

  TpDecoder& decoder_;
  LogitProcessor logits_;
  std::optional<Tokenizer> tokenizer_;
  std::map<SequenceId, Running> running_;
  std::optional<SequenceId> kept_;
};

}  // namespace shardlm
