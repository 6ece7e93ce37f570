#include "infer/cache/recurrent_states.h"

#include <algorithm>
#include <utility>

namespace shardlm {
namespace {

PrefixId prefix_up_to(int64_t position, const Sequence& sequence, const PagePool& tree) {
  return tree.prefix_of(sequence.pages.at((position / page_tokens) - 1));
}

}  // namespace

void RecurrentStates::resume(Sequence& sequence, PrefixId prefix) {
  let_go(sequence.states.source);
  sequence.states.source = pool_.share(pool_.find(prefix).value());
  sequence.states.settled = sequence.cached;
}

bool RecurrentStates::can_provide(const Sequence& sequence) const {
  const HeldStates& held = sequence.states;
  return held.own != no_slot || pool_.available() > 0 ||
         (held.source != no_slot && pool_.users(held.source) == 1);
}

void RecurrentStates::provide(Sequence& sequence) {
  HeldStates& held = sequence.states;
  if (held.own != no_slot) return;
  if (pool_.available() > 0) {
    held.own = pool_.take();
    return;
  }
  // With no other slot left, it writes over the saved state that it starts from.
  pool_.withdraw(held.source);
  held.own = std::exchange(held.source, no_slot);
}

int64_t RecurrentStates::draft_limit(const Sequence& sequence) {
  const int64_t length = std::ssize(sequence.tokens);
  return std::min(length + max_tentative_tokens, page_boundary(length) + page_tokens - 1);
}

int64_t RecurrentStates::add_run(Sequence& sequence, int64_t end, StepPlan& plan) {
  HeldStates& held = sequence.states;
  StateRun& run = plan.state_runs.emplace_back(StateRun{.source = held.source, .target = held.own});
  if (held.source == no_slot && sequence.cached > 0) run.source = held.own;
  held.has_left_source = true;
  if (page_boundary(end) > sequence.cached && pool_.keeps_idle() && pool_.available() > 0) {
    const auto next = sequence.save_points.upper_bound(sequence.cached);
    const auto points = std::distance(next, sequence.save_points.upper_bound(end));
    held.saved_at = points > 0 ? *next : page_boundary(end);
    held.saved = pool_.take();
    run.saved = held.saved;
    run.saved_after = static_cast<int32_t>(held.saved_at - sequence.cached);
    // Past a fallback point, the run would leave no state near its end for a retry.
    if (points > 1 || sequence.fallback_points.contains(held.saved_at)) end = held.saved_at;
  }
  run.replayed = static_cast<int32_t>(sequence.read() - held.settled);
  held.settled = std::min(end, std::ssize(sequence.tokens));
  run.tentative = static_cast<int32_t>(end - held.settled);
  return end;
}

void RecurrentStates::publish(Sequence& sequence, const PagePool& tree) {
  HeldStates& held = sequence.states;
  if (std::exchange(held.has_left_source, false)) let_go(held.source);
  if (held.saved == no_slot) return;
  // Nobody comes back to the middle of a reply, and a slot that is used again takes no new memory.
  const std::optional<int32_t> earlier = last_published(sequence, tree);
  if (earlier && held.published_at > sequence.prompt_length && pool_.users(*earlier) == 0) {
    pool_.withdraw(*earlier);
  }
  const int32_t slot = pool_.publish(held.saved, prefix_up_to(held.saved_at, sequence, tree));
  const bool is_wanted = slot != held.saved || sequence.save_points.contains(held.saved_at);
  pool_.set_worth(slot, held.saved_at);
  pool_.release(slot, is_wanted ? Eviction::last : Eviction::first);
  held.saved = no_slot;
  held.published_at = held.saved_at;
}

void RecurrentStates::release(Sequence& sequence, const PagePool& tree) {
  if (const std::optional<int32_t> latest = last_published(sequence, tree)) {
    pool_.release(pool_.share(*latest), Eviction::last);
  }
  HeldStates& held = sequence.states;
  let_go(held.source);
  let_go(held.saved);
  let_go(held.own);
  weigh(sequence, tree);
  held = {};
}

// The next turn can surely use the first state near the prompt's end, and is likely to use a few
// others. The loss of any other state on its way would only mean going back to the one before.
void RecurrentStates::weigh(const Sequence& sequence, const PagePool& tree) {
  constexpr int64_t likely_share = 4;
  const int64_t surest = page_boundary(sequence.prompt_length - rewritten_tokens);
  int64_t previous = 0;
  for (int64_t end = page_tokens; end <= sequence.published * page_tokens; end += page_tokens) {
    const std::optional<int32_t> slot = pool_.find(prefix_up_to(end, sequence, tree));
    if (!slot) continue;
    const bool is_likely = sequence.is_likely_point(end) || end == sequence.states.published_at;
    const int64_t worth = std::max(end - previous, is_likely ? end / likely_share : 0);
    pool_.set_worth(*slot, previous < surest && end >= surest ? end : worth);
    previous = end;
  }
}

std::optional<int32_t> RecurrentStates::last_published(const Sequence& sequence,
                                                       const PagePool& tree) const {
  const int64_t position = sequence.states.published_at;
  return position == 0 ? std::nullopt : pool_.find(prefix_up_to(position, sequence, tree));
}

void RecurrentStates::let_go(int32_t& slot) {
  if (slot != no_slot) pool_.release(std::exchange(slot, no_slot));
}

}  // namespace shardlm
