#include "infer/scheduler.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"

namespace shardlm {
namespace {

// The first token whose logits are wanted. It has to be read, even if it is in some page.
int64_t first_predicting(const Sequence& sequence) {
  return std::min(sequence.next_scored, std::ssize(sequence.tokens) - 1);
}

bool may_share_next_page(const Sequence& sequence) {
  return sequence.cached % page_tokens == 0 &&
         sequence.cached + page_tokens <= first_predicting(sequence);
}

int32_t last_published_page(const Sequence& sequence) {
  return sequence.published == 0 ? PagePool::root : sequence.pages[sequence.published - 1];
}

std::span<const int32_t> first_unpublished_tokens(const Sequence& sequence) {
  return std::span(sequence.tokens).subspan(sequence.published * page_tokens, page_tokens);
}

void add_run(SequenceId id, Sequence& sequence, int64_t end, StepPlan& plan,
             std::vector<Prediction>& predicted) {
  const int64_t begin = sequence.cached;
  const int64_t first_token = std::ssize(plan.tokens);
  plan.runs.push_back({.first_token = static_cast<int32_t>(first_token),
                       .tokens = static_cast<int32_t>(end - begin),
                       .position = static_cast<int32_t>(begin),
                       .first_page = static_cast<int32_t>(plan.pages.size())});
  plan.tokens.insert(plan.tokens.end(), sequence.tokens.begin() + begin,
                     sequence.tokens.begin() + end);
  plan.pages.insert(plan.pages.end(), sequence.pages.begin(),
                    sequence.pages.begin() + divide_up(end, page_tokens));
  for (int64_t position = first_predicting(sequence); position < end; ++position) {
    plan.predicting.push_back(static_cast<int32_t>(first_token + position - begin));
    predicted.push_back({id, position + 1});
  }
  if (!sequence.reused) sequence.reused = begin;
  sequence.cached = end;
  sequence.awaits_token = end == std::ssize(sequence.tokens);
  sequence.next_scored = std::max(sequence.next_scored, end);
}

}  // namespace

// A pipeline idles for one chunk in each stage, but short chunks make slow products.
int64_t pipelined_chunk(int64_t prompt_tokens, int64_t depth) {
  constexpr int64_t chunks_for_each_stage = 4;
  constexpr int64_t shortest_chunk = 64;
  return std::max(shortest_chunk, divide_up(prompt_tokens, chunks_for_each_stage * depth));
}

SequenceId Scheduler::add(std::span<const int32_t> prompt, bool scores_prompt) {
  invariant(!prompt.empty(), "a prompt has a token");
  Sequence& sequence = sequences_[next_id_];
  sequence.tokens.assign(prompt.begin(), prompt.end());
  sequence.prompt_length = std::ssize(prompt);
  if (scores_prompt) sequence.next_scored = 0;
  return next_id_++;
}

void Scheduler::append(SequenceId id, int32_t token) {
  Sequence& sequence = sequences_.at(id);
  sequence.tokens.push_back(token);
  sequence.awaits_token = false;
}

void Scheduler::remove(SequenceId id) {
  publish_pages(sequences_.at(id));
  release_pages(sequences_.at(id));
  sequences_.erase(id);
}

void Scheduler::forget_progress() {
  for (auto& [id, sequence] : sequences_) {
    release_pages(sequence);
    sequence.tokens.resize(sequence.prompt_length);
    sequence.awaits_token = false;
  }
  pool_.forget_idle();
}

void Scheduler::plan_step(StepPlan& plan, std::vector<Prediction>& predicted, int64_t depth) {
  plan.clear();
  plan.first_logit_row = static_cast<int32_t>(predicted.size());
  // Not any sooner, since no run may read a page that another run of its step writes.
  for (auto& [id, sequence] : sequences_) {
    publish_pages(sequence);
  }
  const int64_t free_rows = limits_.sequences - std::ssize(predicted);
  admit(free_rows, plan);
  divide({depth == 1 ? limits_.tokens : thin_out(depth), free_rows});
  for (const auto& [id, sequence, end] : turns_) {
    if (end > sequence->cached) add_run(id, *sequence, end, plan, predicted);
  }
}

void Scheduler::admit(int64_t places, StepPlan& plan) {
  turns_.clear();
  for (auto entry = sequences_.begin(); entry != sequences_.end() && places > 0; ++entry) {
    auto& [id, sequence] = *entry;
    if (sequence.awaits_token) continue;
    --places;
    reuse_pages(sequence);
    if (can_share_next_page_soon(sequence)) continue;
    if (!provide_pages(entry, plan)) break;
    turns_.push_back({id, &sequence, sequence.cached});
  }
}

void Scheduler::reuse_pages(Sequence& sequence) {
  while (may_share_next_page(sequence)) {
    const auto page =
        pool_.share(last_published_page(sequence), first_unpublished_tokens(sequence));
    if (!page) return;
    if (sequence.published == std::ssize(sequence.pages)) {
      sequence.pages.push_back(*page);
    } else {
      pool_.release(std::exchange(sequence.pages[sequence.published], *page));
    }
    ++sequence.published;
    sequence.cached += page_tokens;
  }
}

// Of prompts that arrive together and start alike, the oldest is read and the others wait for it.
bool Scheduler::can_share_next_page_soon(const Sequence& sequence) const {
  if (!may_share_next_page(sequence)) return false;
  const auto start = std::views::take(sequence.cached + page_tokens);
  return std::ranges::any_of(turns_, [&](const Turn& turn) {
    return std::ranges::equal(turn.sequence->tokens | start, sequence.tokens | start);
  });
}

// A sequence gets the pages for all its tokens at once, so that none is half read and then stuck.
bool Scheduler::provide_pages(Sequences::iterator needy, StepPlan& plan) {
  Sequence& sequence = needy->second;
  const int64_t needed = divide_up(std::ssize(sequence.tokens), page_tokens);
  invariant(needed <= pool_.capacity(), "a sequence fits the KV cache");
  const int64_t missing = needed - std::ssize(sequence.pages);
  for (auto youngest = std::prev(sequences_.end()); free_pages() < missing; --youngest) {
    if (youngest == needy) return false;
    Sequence& victim = youngest->second;
    if (victim.reused && !victim.pages.empty()) ++preemptions_;
    release_pages(victim);
  }
  while (std::ssize(sequence.pages) < needed) {
    sequence.pages.push_back(pool_.take(plan.wiped_pages));
  }
  return true;
}

// Leaves all but one part in `depth` of the replies to later steps. Returns the step's tokens.
int64_t Scheduler::thin_out(int64_t depth) {
  int64_t replies =
      std::ranges::count(sequences_ | std::views::values, true, &Sequence::awaits_token);
  int64_t prompt_tokens = 0;
  for (const Turn& turn : turns_) {
    const Sequence& sequence = *turn.sequence;
    if (turn.unread() == 1) {
      ++replies;
    } else {
      prompt_tokens += std::ssize(sequence.tokens) - sequence.reused.value_or(sequence.cached);
    }
  }
  const int64_t most_replies = divide_up(replies, depth);
  int64_t seen = 0;
  std::erase_if(turns_,
                [&](const Turn& turn) { return turn.unread() == 1 && ++seen > most_replies; });
  return std::min(limits_.tokens,
                  pipelined_chunk(prompt_tokens, depth) + std::min(seen, most_replies));
}

// Every reply gets its one token. Half of the rest goes to the shortest prompts, so that a long one
// does not hold them up, and half to the oldest, so that they cannot hold it up for ever.
void Scheduler::divide(Budget budget) {
  for (Turn& turn : turns_) {
    if (turn.unread() == 1) turn.extend(budget);
  }
  Budget half{budget.tokens / 2, budget.logit_rows / 2};
  budget = {budget.tokens - half.tokens, budget.logit_rows - half.logit_rows};
  std::ranges::sort(turns_, {}, [](const Turn& turn) { return std::pair(turn.unread(), turn.id); });
  for (Turn& turn : turns_) {
    turn.extend(half);
  }
  budget = {budget.tokens + half.tokens, budget.logit_rows + half.logit_rows};
  std::ranges::sort(turns_, {}, &Turn::id);
  for (Turn& turn : turns_) {
    turn.extend(budget);
  }
}

void Scheduler::Turn::extend(Budget& budget) {
  const int64_t first_with_logits = std::max(end, first_predicting(*sequence));
  const int64_t new_end = std::min(
      {std::ssize(sequence->tokens), end + budget.tokens, first_with_logits + budget.logit_rows});
  budget.tokens -= new_end - end;
  budget.logit_rows -= std::max<int64_t>(0, new_end - first_with_logits);
  end = new_end;
}

void Scheduler::publish_pages(Sequence& sequence) {
  for (; sequence.published < sequence.cached / page_tokens; ++sequence.published) {
    int32_t& page = sequence.pages[sequence.published];
    page = pool_.publish(page, last_published_page(sequence), first_unpublished_tokens(sequence));
  }
}

void Scheduler::release_pages(Sequence& sequence) {
  for (const int32_t page : std::views::reverse(sequence.pages)) {
    pool_.release(page);
  }
  sequence.pages.clear();
  sequence.cached = 0;
  sequence.published = 0;
}

}  // namespace shardlm
