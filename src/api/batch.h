// Sequences that the caller steps together. Every rank knows their lengths and what comes next, so
// each refuses a wrong call by itself, and alike.
#pragma once

#include <shardlm/generate.h>

#include <string_view>
#include <vector>

#include "infer/sample/logit_processor.h"

namespace shardlm::v1 {

// Throws InputError for a value out of range.
shardlm::Sampling for_engine(const Sampling& sampling);

// Its methods are collective.
class Batch {
 public:
  explicit Batch(shardlm::TpDecoder& decoder);

  void set_prompts(const std::vector<TokenIds>& prompts);
  void clear();
  void reset();
  void forward_context();
  void forward_generate();
  TokenIds sample(const Sampling& sampling);

 private:
  enum class Next { set_prompts, forward_context, sample, forward_generate, reset };

  void expect(Next call) const;
  static std::string_view name_of(Next call);
  // Throws InputError unless the cache holds these prompts and that many tokens after each.
  void check_room(const std::vector<int64_t>& lengths, int64_t generated) const;

  shardlm::TpDecoder& decoder_;
  shardlm::LogitProcessor logits_;
  // On rank 0.
  std::vector<SequenceId> sequences_;
  std::vector<int64_t> prompt_lengths_;
  int64_t generated_ = 0;
  Next next_ = Next::set_prompts;
};

}  // namespace shardlm::v1
