// Samples each sequence's next token from a TpDecoder's logits, on rank 0.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "infer/request.h"
#include "infer/sample/row_sampler.h"
#include "infer/tp_decoder.h"
#include "text/grammar/grammar.h"
#include "text/reply/thought_budget.h"

namespace shardlm {

struct SamplingRules {
  Sampling sampling;
  int64_t top_logprobs = 0;
  std::optional<GrammarMatcher> grammar;
  std::optional<ThoughtBudget> thought_budget;

  // Takes each token of the reply.
  void accept(int32_t id) {
    if (grammar) grammar->accept(id);
    if (thought_budget) thought_budget->accept(id);
  }
};

struct Choice {
  SequenceId sequence = 0;
  ScoredToken token;
  // The token was not chosen, but is in a prompt that is being scored.
  bool is_in_prompt = false;
  bool completes_grammar = false;
  bool has_finite_logits = true;
  // There is no token yet. A draft was not finite, so the sequence is read again without it.
  bool has_restarted = false;
  // Why there is no token, if there is none. The sequence cannot go on.
  std::optional<std::string> fault;
};

class LogitProcessor {
 public:
  explicit LogitProcessor(TpDecoder& decoder) : decoder_(decoder) {}

  void set_rules(SequenceId sequence, SamplingRules rules);
  void forget(SequenceId sequence) { rules_.erase(sequence); }

  // Samples every prediction that the decoder has ready, but for those after a wrong draft. It
  // appends each token to its sequence and then tells `take`, which may remove that sequence.
  // Unless a sequence needs all its logits, only the best few leave the device or their rank.
  void forward(const std::function<void(const Choice&)>& take);

 private:
  const LogitSummary& summary(std::span<const Prediction> predictions);
  void choose(const LogitSummary& summary, int64_t row, int64_t position, Choice& choice);
  // Returns the token and its logit.
  Candidate choose_among_all(SamplingRules& rules, SequenceId id, int64_t row);

  TpDecoder& decoder_;
  std::map<SequenceId, SamplingRules> rules_;
  std::vector<int32_t> requested_ids_;
  std::vector<float> all_logits_;
  RowSampler sampler_;
};

}  // namespace shardlm
