#include "infer/scheduler.h"

#include <algorithm>

#include "base/error.h"

namespace shardlm {

Scheduler::Scheduler(StepLimits limits, int64_t pages) : limits_(limits), pages_(pages) {}

SequenceId Scheduler::add(std::span<const int32_t> prompt) {
  const SequenceId id = next_id_++;
  sequences_.try_emplace(id);
  restart(id, prompt);
  return id;
}

void Scheduler::append(SequenceId id, int32_t token) {
  sequences_.at(id).tokens.push_back(token);
}

void Scheduler::remove(SequenceId id) {
  cut_cache(sequences_.at(id), 0);
  sequences_.erase(id);
}

void Scheduler::restart(SequenceId id, std::span<const int32_t> prompt) {
  invariant(!prompt.empty(), "a prompt has a token");
  Sequence& sequence = sequences_.at(id);
  const int64_t common = std::ranges::mismatch(prompt, sequence.tokens).in1 - prompt.begin();
  // The last token is always read, for its logits.
  cut_cache(sequence, std::min({common, sequence.cached, std::ssize(prompt) - 1}));
  sequence.tokens.assign(prompt.begin(), prompt.end());
  sequence.prompt_length = std::ssize(prompt);
}

void Scheduler::forget_progress() {
  for (auto& [id, sequence] : sequences_) {
    cut_cache(sequence, 0);
    sequence.tokens.resize(sequence.prompt_length);
  }
}

void Scheduler::plan_step(StepPlan& plan, std::vector<SequenceId>& predicted) {
  plan.clear();
  plan.first_logit_row = static_cast<int32_t>(predicted.size());
  for (auto entry = sequences_.begin(); entry != sequences_.end(); ++entry) {
    auto& [id, sequence] = *entry;
    const int64_t unread = std::ssize(sequence.tokens) - sequence.cached;
    if (unread == 0) continue;
    const int64_t count = std::min(unread, limits_.tokens - std::ssize(plan.tokens));
    if (count == 0 || std::ssize(predicted) == limits_.sequences || !provide_pages(entry)) break;

    plan.runs.push_back({.first_token = static_cast<int32_t>(plan.tokens.size()),
                         .tokens = static_cast<int32_t>(count),
                         .position = static_cast<int32_t>(sequence.cached),
                         .first_page = static_cast<int32_t>(plan.pages.size())});
    const auto first = sequence.tokens.begin() + sequence.cached;
    plan.tokens.insert(plan.tokens.end(), first, first + count);
    plan.pages.insert(plan.pages.end(), sequence.pages.begin(), sequence.pages.end());
    sequence.cached += count;
    if (count == unread) {
      plan.predicting.push_back(static_cast<int32_t>(plan.tokens.size() - 1));
      predicted.push_back(id);
    }
  }
}

// A sequence gets the pages for all its tokens at once, so that none is half read and then stuck.
bool Scheduler::provide_pages(Sequences::iterator needy) {
  Sequence& sequence = needy->second;
  const int64_t needed = divide_up(std::ssize(sequence.tokens), page_tokens);
  invariant(needed <= pages_, "a sequence fits the KV cache");
  const int64_t missing = needed - std::ssize(sequence.pages);
  for (auto youngest = std::prev(sequences_.end()); free_pages() < missing; --youngest) {
    if (youngest == needy) return false;
    cut_cache(youngest->second, 0);
  }
  while (std::ssize(sequence.pages) < needed) {
    sequence.pages.push_back(take_page());
  }
  return true;
}

int32_t Scheduler::take_page() {
  if (returned_pages_.empty()) return next_fresh_page_++;
  const int32_t page = returned_pages_.back();
  returned_pages_.pop_back();
  return page;
}

void Scheduler::cut_cache(Sequence& sequence, int64_t length) {
  sequence.cached = length;
  while (std::ssize(sequence.pages) > divide_up(length, page_tokens)) {
    returned_pages_.push_back(sequence.pages.back());
    sequence.pages.pop_back();
  }
}

}  // namespace shardlm
