// What is asked of a Generator, and what comes back.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/embedding_recipe.h"
#include "infer/cache/sequence.h"
#include "infer/sample/sampling.h"
#include "text/reply/reply_text.h"

namespace shardlm {

class GrammarMatcher;

constexpr int64_t max_top_logprobs = 20;

// Log-probabilities are under the logits as the model gave them.
struct LikelyToken {
  int32_t id = 0;
  float logprob = 0;
  bool operator==(const LikelyToken&) const = default;
};

struct Request {
  std::vector<int32_t> prompt;
  Sampling sampling;
  // The reply ends sooner if the context is full. With 0 the prompt is only read.
  std::optional<int64_t> max_tokens;
  std::vector<int32_t> eos_ids;
  std::vector<std::string> stop_strings;
  Markers markers = Markers::hidden;
  // How many of the likeliest tokens to report at each position.
  int64_t top_logprobs = 0;
  // Whether to report the prompt's log-probabilities too. It is then read whole, cached or not.
  bool scores_prompt = false;
  // What the reply must match, if anything. The request follows a copy of it.
  std::shared_ptr<const GrammarMatcher> grammar;
  // Stop strings count only in its content, and the reply ends with the only call that it allows.
  // A thought is closed at its budget. Unset: see presumed_form().
  std::shared_ptr<const ReplyForm> form;
  Owner owner;
  // In place of the generator's, as an adapter may have its own.
  std::optional<Tokenizer> tokenizer;
  // For a model that embeds, which only reads the prompt.
  std::vector<Pooling> poolings;
  // Of a reply that another generator began and did not end. It is read with the prompt, and the
  // listener hears only of what follows.
  std::vector<LikelyToken> reply_so_far;

  // Whether it wants something of each of the prompt's tokens, so that none can come from the
  // cache.
  bool reads_whole_prompt() const;
};

struct ScoredToken {
  int32_t id = 0;
  float logprob = 0;
  // The likeliest first.
  std::vector<LikelyToken> top;
  bool operator==(const ScoredToken&) const = default;
};

enum class FinishReason { stop, length };

struct Completion {
  // With the final EOS, if any.
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
  // Without EOS or the stop string. Empty if there is no tokenizer.
  std::string text;
  FinishReason finish_reason = FinishReason::length;
  // The one that ended it, if one did.
  std::optional<std::string> stop_string;
  int64_t prompt_tokens = 0;
  // How many of those did not have to be read.
  int64_t cached_tokens = 0;
  // How many guessed tokens were checked, and how many of those were right.
  int64_t drafted = 0;
  int64_t accepted = 0;
  // From the request's poolings.
  std::vector<float> embedding;
};

// How far a prompt has been read.
struct PromptProgress {
  // With those that were cached already.
  int64_t read_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t prompt_tokens = 0;
};

// Hears of a batch of requests, each by its index. A request that is not cancelled ends with one
// call of on_finish or on_error. All but on_finish may be left empty.
struct Listener {
  // After each step that read some of the prompt and left some.
  std::function<void(size_t request, PromptProgress progress)> on_progress;
  // When the prompt has been read, with how many of its tokens did not have to be.
  std::function<void(size_t request, int64_t cached_tokens)> on_read;
  // Before the reply, if scores_prompt is set: each token of the prompt but the first.
  std::function<void(size_t request, std::vector<ScoredToken> tokens)> on_prompt;
  // For each token, with the text that it made ready, which may be none.
  std::function<void(size_t request, const ScoredToken& token, std::string_view text)> on_token;
  std::function<void(size_t request, Completion completion)> on_finish;
  // If this is empty, the error is thrown instead.
  std::function<void(size_t request, const std::string& message)> on_error;
};

// Throws InputError unless the prompt is in the vocabulary and leaves room for a reply.
void check_prompt(std::span<const int32_t> prompt, int64_t vocabulary, int64_t context);

// The same, and for all else that a request holds. One for no tokens may fill the context.
void check_request(const Request& request, int64_t vocabulary, int64_t context);

}  // namespace shardlm
