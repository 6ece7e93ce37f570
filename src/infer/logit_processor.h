// Samples each sequence's next token from a TpDecoder's logits, on rank 0.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "infer/sampling.h"
#include "infer/tp_decoder.h"

namespace shardlm {

struct Choice {
  SequenceId sequence = 0;
  int32_t token = 0;
  // Under the logits as the model gave them.
  float logprob = 0;
};

class LogitProcessor {
 public:
  explicit LogitProcessor(TpDecoder& decoder);

  void set_sampling(SequenceId sequence, const Sampling& sampling);
  void forget(SequenceId sequence) { samplings_.erase(sequence); }

  // Samples every prediction that the decoder has ready, and appends each token to its sequence.
  // Unless a sequence needs all its logits, only the best few leave the device.
  std::span<const Choice> forward();

 private:
  int64_t fetch_best(const Predictions& predictions);
  int32_t sample(SequenceId id);
  // Both return the chosen token with the model's own logit for it.
  Candidate choose_among_best(SequenceId id, int64_t first, int64_t count);
  Candidate choose_among_all(SequenceId id, const Tensor& logits);

  TpDecoder& decoder_;
  std::map<SequenceId, Sampling> samplings_;
  Buffer device_memory_;
  std::vector<int32_t> best_ids_;
  std::vector<float> best_logits_;
  std::vector<float> log_sums_;
  std::vector<float> all_logits_;
  std::vector<Candidate> candidates_;
  std::vector<Choice> choices_;
};

}  // namespace shardlm
