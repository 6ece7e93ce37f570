// A small network that predicts a decoder's sequences, a token at a time and past their ends.
#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "infer/sample/sampling.h"
#include "infer/tp_decoder.h"

namespace shardlm {

// A sequence, and its draft so far.
struct DraftQuery {
  SequenceId sequence = 0;
  std::span<const int32_t> draft;
};

struct Forecast {
  // The largest logits, in falling order. None if the network cannot tell.
  std::vector<Candidate> best;
  float log_sum = 0;

  static Forecast from(const LogitSummary& summary, int64_t row) {
    const float log_sum = summary.log_sum(row);
    return std::isfinite(log_sum) ? Forecast{summary.best(row), log_sum} : Forecast{};
  }
};

class DraftNetwork {
 public:
  struct Answer {
    // One for each query.
    std::vector<Forecast> forecasts;
    // What the network had to read for them.
    int64_t tokens = 0;
  };

  virtual ~DraftNetwork() = default;

  // Comes after each of the decoder's steps has been sampled, for any of its sequences that got a
  // token, or none. Their drafts are empty.
  virtual Answer start(const StepRecord& step, std::span<const DraftQuery> queries,
                       int64_t candidates) = 0;
  // For some of the last call's sequences that had a forecast, whose drafts have one more token.
  virtual Answer extend(std::span<const DraftQuery> queries, int64_t candidates) = 0;

  // Just before the scheduler removes it, or once it is to have no more drafts.
  virtual void forget(SequenceId sequence) = 0;
};

}  // namespace shardlm
