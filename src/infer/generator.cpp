#include "infer/generator.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace shardlm {

void check_prompt(std::span<const int32_t> prompt, int64_t vocabulary, int64_t context) {
  if (prompt.empty()) throw InputError("the prompt is empty; give it at least one token");
  if (std::ssize(prompt) >= context) {
    throw InputError(
        "the prompt has {} tokens, but the context of {} is too short for it and a reply; shorten "
        "the prompt",
        prompt.size(), context);
  }
  for (const int32_t id : prompt) {
    if (id < 0 || id >= vocabulary) {
      throw InputError("token id {} is out of range: the model's vocabulary has ids 0 to {}", id,
                       vocabulary - 1);
    }
  }
}

KvDemand kv_demand(std::span<const Request> requests, int64_t context, StepLimits limits) {
  KvDemand demand;
  std::vector<int64_t> pages;
  for (const Request& request : requests) {
    const auto length = [&](int64_t default_reply) {
      return std::min(context,
                      std::ssize(request.prompt) + request.max_tokens.value_or(default_reply));
    };
    demand.least_tokens = std::max(demand.least_tokens, length(1));
    pages.push_back(divide_up(length(context), page_tokens));
  }
  std::ranges::sort(pages, std::greater{});
  pages.resize(std::min(std::ssize(pages), limits.sequences));
  demand.most_pages = std::reduce(pages.begin(), pages.end());
  return demand;
}

Generator::Generator(TpDecoder& decoder, std::optional<Tokenizer> tokenizer)
    : decoder_(decoder), logits_(decoder), tokenizer_(std::move(tokenizer)) {}

void Generator::generate(std::span<const Request> requests, const Listener& listener) {
  for (const Request& request : requests) {
    check_prompt(request.prompt, decoder_.spec().vocabulary, decoder_.context());
  }
  size_t started = 0;
  while (started < requests.size() || !running_.empty()) {
    for (; started < requests.size() && std::ssize(running_) < decoder_.limits().sequences;
         ++started) {
      start(requests[started], started);
    }
    invariant(decoder_.step(), "a running request has a token to read");
    for (const Choice& choice : logits_.forward()) {
      if (!accept(running_.at(choice.sequence), choice, listener)) continue;
      running_.erase(choice.sequence);
      logits_.forget(choice.sequence);
      if (running_.empty()) {
        kept_ = choice.sequence;
      } else {
        decoder_.scheduler().remove(choice.sequence);
      }
    }
  }
}

void Generator::finish() {
  if (kept_) decoder_.scheduler().remove(*kept_);
  kept_.reset();
  invariant(!decoder_.step(), "no request is left");
}

void Generator::start(const Request& request, size_t index) {
  const int64_t room = decoder_.context() - std::ssize(request.prompt);
  Running running{index, request, std::min(room, request.max_tokens.value_or(room))};
  invariant(running.max_tokens > 0 && (tokenizer_ || request.stop_strings.empty()),
            "a request wants a token, and its stop strings have a tokenizer");
  if (tokenizer_) running.text.emplace(*tokenizer_, request.prompt, request.stop_strings);

  if (kept_) decoder_.scheduler().restart(*kept_, request.prompt);
  const SequenceId id = kept_ ? *kept_ : decoder_.scheduler().add(request.prompt);
  kept_.reset();
  logits_.set_sampling(id, request.sampling);
  running_.emplace(id, std::move(running));
}

bool Generator::accept(Running& running, const Choice& choice, const Listener& listener) {
  Completion& completion = running.completion;
  completion.tokens.push_back(choice.token);
  completion.logprobs.push_back(choice.logprob);
  const bool is_eos = std::ranges::count(running.request.eos_ids, choice.token) > 0;
  const bool is_last = is_eos || std::ssize(completion.tokens) == running.max_tokens;

  std::string text;
  bool met_stop_string = false;
  if (running.text) {
    if (!is_eos) text = running.text->push(choice.token);
    if (is_last) text += running.text->finish();
    met_stop_string = running.text->stopped();
  }
  completion.text += text;
  listener.on_token(running.index, text);
  if (!is_last && !met_stop_string) return false;

  if (is_eos || met_stop_string) completion.finish_reason = FinishReason::stop;
  listener.on_finish(running.index, std::move(completion));
  return true;
}

}  // namespace shardlm
