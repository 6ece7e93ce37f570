#include "infer/request.h"

#include "base/error.h"
#include "infer/sample/pooler.h"
#include "text/reply/stop_filter.h"

namespace shardlm {
namespace {

void check_id(int32_t id, int64_t vocabulary) {
  if (id < 0 || id >= vocabulary) {
    throw InputError("token id {} is out of range: the model's vocabulary has ids 0 to {}", id,
                     vocabulary - 1);
  }
}

}  // namespace

bool Request::reads_whole_prompt() const {
  return scores_prompt || needs_every_state(poolings);
}

void check_prompt(std::span<const int32_t> prompt, int64_t vocabulary, int64_t context) {
  if (prompt.empty()) throw InputError("the prompt is empty; give it at least one token");
  if (std::ssize(prompt) >= context) {
    throw InputError(
        "the prompt has {} tokens, but the context of {} is too short for it and a reply; shorten "
        "the prompt",
        prompt.size(), context);
  }
  for (const int32_t id : prompt) {
    check_id(id, vocabulary);
  }
}

void check_request(const Request& request, int64_t vocabulary, int64_t context) {
  const bool fills_context = request.max_tokens == 0 && std::ssize(request.prompt) == context;
  check_prompt(request.prompt, vocabulary, fills_context ? context + 1 : context);
  for (const LogitBias& bias : request.sampling.logit_bias) {
    check_id(bias.id, vocabulary);
  }
  if (request.max_tokens.value_or(0) < 0) throw InputError("max_tokens must not be negative");
  if (request.top_logprobs < 0 || request.top_logprobs > max_top_logprobs) {
    throw InputError("ask for the log-probabilities of 0 to {} tokens, not {}", max_top_logprobs,
                     request.top_logprobs);
  }
  const StopFilter checked(request.stop_strings);
}

}  // namespace shardlm
