// Samples each sequence's next token from a TpDecoder's logits, on rank 0.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "infer/request.h"
#include "infer/row_sampler.h"
#include "infer/tp_decoder.h"
#include "text/grammar.h"

namespace shardlm {

struct SamplingRules {
  Sampling sampling;
  int64_t top_logprobs = 0;
  std::optional<GrammarMatcher> grammar;
};

struct Choice {
  SequenceId sequence = 0;
  ScoredToken token;
  // The token was not chosen, but is in a prompt that is being scored.
  bool is_in_prompt = false;
  bool completes_grammar = false;
  bool has_finite_logits = true;
  // Why there is no token, if there is none. The sequence cannot go on.
  std::optional<std::string> fault;
};

class LogitProcessor {
 public:
  explicit LogitProcessor(TpDecoder& decoder);

  void set_rules(SequenceId sequence, SamplingRules rules);
  void forget(SequenceId sequence) { rules_.erase(sequence); }

  // Samples every prediction that the decoder has ready, and appends each token to its sequence.
  // Unless a sequence needs all its logits, only the best few leave the device.
  std::span<const Choice> forward();

 private:
  void fetch_best(const Predictions& predictions);
  void choose(const Predictions& predictions, int64_t row);
  int32_t choose_among_all(SamplingRules& rules, const Sequence& sequence, const Tensor& logits);
  // The first `count` of the row's best logits.
  std::span<Candidate> best_of(int64_t row, int64_t count);

  TpDecoder& decoder_;
  std::map<SequenceId, SamplingRules> rules_;
  Buffer device_memory_;
  // How many each row has in best_ids_ and best_logits_.
  int64_t best_count_ = 0;
  std::vector<int32_t> best_ids_;
  std::vector<float> best_logits_;
  std::vector<float> log_sums_;
  std::vector<float> chosen_logits_;
  std::vector<float> all_logits_;
  std::vector<Candidate> candidates_;
  RowSampler sampler_;
  std::vector<Choice> choices_;
};

}  // namespace shardlm
