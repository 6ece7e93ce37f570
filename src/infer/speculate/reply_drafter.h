// Follows one reply, and strings the drafters' best guesses into a draft of its next tokens.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "infer/request.h"
#include "infer/speculate/draft_network.h"
#include "infer/speculate/lookup.h"
#include "text/grammar/grammar.h"

namespace shardlm {

constexpr int64_t max_draft_tokens = 15;

class ReplyDrafter {
 public:
  // The history and `acceptance` must outlive it.
  ReplyDrafter(const Request& request, int64_t max_tokens, int64_t vocabulary,
               const ReplyHistory& history, Acceptance& acceptance);

  // Takes the reply's true next token, and learns from what had been guessed there. With
  // `tries_lookup` it also learns from what lookup would have guessed, which is most of the work.
  void follow(int32_t token, bool tries_lookup);

  // Of at most `room` tokens.
  void start_draft(int64_t room);
  std::span<const int32_t> draft() const { return draft_; }
  // For each token, that it and all before it are right.
  std::span<const double> chances() const { return chances_; }
  double last_chance() const { return chances_.empty() ? 1 : chances_.back(); }
  bool can_extend() const { return room_ > std::ssize(draft_); }

  // At the next token, by lookup or from the grammar. These cost next to nothing.
  const std::optional<Guess>& free_guess() const { return free_guess_; }
  // How many of its best tokens a network's forecast should have.
  int64_t candidates() const;
  // It samples as the model will, with the same noise.
  std::optional<Guess> guess_from(Forecast forecast);

  void extend(Guess guess);

 private:
  void find_free_guess();
  bool is_allowed(int32_t token);

  Sampling sampling_;
  std::vector<int32_t> eos_ids_;
  int64_t vocabulary_;
  Acceptance& acceptance_;
  Acceptance::ReplyBias bias_{};
  Lookup lookup_;
  std::optional<GrammarMatcher> grammar_;
  int64_t prompt_length_;
  int64_t end_;
  TokenCounts counts_;

  std::vector<int32_t> draft_;
  std::vector<double> chances_;
  // Those that no true token has met yet.
  std::vector<Guess> guesses_;
  int64_t room_ = 0;
  // These two are at the draft's end.
  Trail trail_;
  std::optional<GrammarMatcher> scout_;
  std::optional<Guess> free_guess_;
};

}  // namespace shardlm
