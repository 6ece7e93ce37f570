#include "infer/schedule/scheduler.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <utility>

#include "base/error.h"

namespace shardlm {
namespace {

// At doubling distances from the end, so that a prompt which differs in its last n tokens, as an
// agent's next task does, reads no more than about n of the others again.
void add_save_points(Sequence& sequence, int64_t most_fallbacks) {
  const int64_t length = sequence.prompt_length;
  for (int64_t changed = 2 * page_tokens; changed + page_tokens <= length && most_fallbacks-- > 0;
       changed *= 2) {
    sequence.fallback_points.insert(page_boundary(length - changed));
  }
  sequence.save_points = sequence.fallback_points;
  for (const int64_t changed : {int64_t{1}, rewritten_tokens}) {
    sequence.expect_to_resume_at(page_boundary(std::max<int64_t>(0, length - changed)));
  }
}

// For a plan's last run.
void count_adapter_rows(AdapterId adapter, StepPlan& plan) {
  if (plan.adapters.empty() || plan.adapters.back().adapter != adapter) {
    const AdapterRows last = plan.adapters.empty() ? AdapterRows{} : plan.adapters.back();
    plan.adapters.push_back({adapter, {last.tokens.end, 0}, {last.predicting.end, 0}});
  }
  plan.adapters.back().tokens.end = std::ssize(plan.tokens);
  plan.adapters.back().predicting.end = std::ssize(plan.predicting);
}

}  // namespace

// A pipeline idles for one chunk in each stage, but short chunks make slow products.
int64_t pipelined_chunk(int64_t prompt_tokens, int64_t depth) {
  constexpr int64_t chunks_for_each_stage = 4;
  constexpr int64_t shortest_chunk = 64;
  return std::max(shortest_chunk, divide_up(prompt_tokens, chunks_for_each_stage * depth));
}

SequenceId Scheduler::add(std::span<const int32_t> prompt, bool scores_prompt, Owner owner) {
  invariant(!prompt.empty(), "a prompt has a token");
  Sequence& sequence = sequences_[next_id_];
  sequence.tokens.assign(prompt.begin(), prompt.end());
  sequence.prompt_length = std::ssize(prompt);
  sequence.owner = std::move(owner);
  line_.clear();
  add_save_points(sequence, cache_.most_fallback_points());
  if (scores_prompt) sequence.next_scored = 0;
  return next_id_++;
}

void Scheduler::append(SequenceId id, int32_t token) {
  Sequence& sequence = sequences_.at(id);
  sequence.next_scored = std::max(sequence.next_scored, std::ssize(sequence.tokens));
  sequence.tokens.push_back(token);
  sequence.ends_in_draft = sequence.cached_drafts > 0 && sequence.draft.front() == token;
  if (!sequence.ends_in_draft) {
    drop_draft(id);
    sequence.awaits_token = false;
    return;
  }
  sequence.draft.erase(sequence.draft.begin());
  --sequence.cached_drafts;
  ++sequence.cached;
  ++sequence.accepted;
}

void Scheduler::propose(SequenceId id, int32_t token) {
  Sequence& sequence = sequences_.at(id);
  sequence.draft.push_back(token);
  sequence.awaits_token = false;
}

void Scheduler::drop_draft(SequenceId id) {
  Sequence& sequence = sequences_.at(id);
  sequence.draft.clear();
  sequence.cached_drafts = 0;
}

int64_t Scheduler::draft_room(const Sequence& sequence) const {
  if (!confines_drafts_) return std::numeric_limits<int64_t>::max();
  const int64_t length = std::ssize(sequence.tokens);
  if (!allows_drafts() || sequence.cached + 1 < length) return 0;
  // A new page may evict a prefix, and a full one may be swapped for an older copy.
  return std::min(short_step_tokens - 1, (sequence.needed_pages() * page_tokens) - length);
}

void Scheduler::restart(SequenceId id) {
  Sequence& sequence = sequences_.at(id);
  drop_draft(id);
  cache_.release(sequence);
  sequence.awaits_token = false;
  cache_.distrust_unused();
}

bool Scheduler::is_reading_prompt() const {
  return std::ranges::any_of(sequences_ | std::views::values, [&](const Sequence& sequence) {
    return sequence.last_turn == steps_ && sequence.cached + 1 < std::ssize(sequence.tokens);
  });
}

std::span<const TokenCounts::Count> Scheduler::count_tokens(SequenceId id) {
  Sequence& sequence = sequences_.at(id);
  return sequence.counts.update(sequence.tokens, sequence.prompt_length);
}

void Scheduler::remove(SequenceId id) {
  line_.clear();
  Sequence& sequence = sequences_.at(id);
  // Without a draft its last token would be unread, and leave less for others to share.
  if (sequence.ends_in_draft) --sequence.cached;
  cache_.publish(sequence);
  if (on_remove_) on_remove_(id, sequence);
  cache_.release(sequence);
  sequences_.erase(id);
}

void Scheduler::forget_progress() {
  for (auto& [id, sequence] : sequences_) {
    cache_.release(sequence);
    sequence.tokens.resize(sequence.prompt_length);
    sequence.draft.clear();
    sequence.counts = {};
    sequence.awaits_token = false;
  }
  cache_.forget_idle();
}

void Scheduler::plan_step(StepPlan& plan, std::vector<Prediction>& predicted, int64_t depth) {
  plan.clear();
  plan.first_logit_row = static_cast<int32_t>(predicted.size());
  // Not any sooner, since no run may read what another run of its step writes.
  for (auto& [id, sequence] : sequences_) {
    sequence.ends_in_draft = false;
    // A draft that is under way may yet prove not to be finite.
    if (!sequence.awaits_token || sequence.cached_drafts == 0) cache_.publish(sequence);
  }
  const int64_t free_rows = limits_.logit_rows() - std::ssize(predicted);
  const int64_t places = std::min(limits_.sequences, free_rows);
  admit(places, plan);
  const int64_t tokens = depth == 1 ? limits_.tokens : thin_out(depth);
  Budget left{tokens, places};
  divide(left);
  add_drafts({left.tokens + limits_.tokens - tokens, left.logit_rows + free_rows - places}, plan);
  ++steps_;
  planned_.clear();
  std::ranges::sort(turns_, {}, [](const Turn& turn) {
    return std::pair(turn.sequence->owner.adapter, turn.id);
  });
  for (const Turn& turn : turns_) {
    turn.sequence->last_turn = steps_;
    if (turn.end > turn.sequence->read()) add_run(turn, plan, predicted);
  }
  if (plan.adapters.size() == 1 && plan.adapters.front().adapter == 0) plan.adapters.clear();
}

void Scheduler::line_up() {
  std::map<int64_t, int64_t> group_sizes;
  std::multimap<int64_t, Sequences::value_type*> by_place_in_group;
  for (auto& entry : sequences_) {
    by_place_in_group.emplace(group_sizes[entry.second.owner.group]++, &entry);
  }
  std::ranges::copy(by_place_in_group | std::views::values, std::back_inserter(line_));
  groups_ = group_sizes.size();
}

void Scheduler::admit(int64_t places, StepPlan& plan) {
  turns_.clear();
  if (line_.empty()) line_up();
  int64_t unclaimed = places;
  for (size_t index = 0; index < line_.size() && (unclaimed > 0 || index < groups_); ++index) {
    auto& [id, sequence] = *line_[index];
    if (sequence.awaits_token) continue;
    --unclaimed;
    const int64_t resumable = cache_.find_resumable(sequence);
    if (waits_for_an_older(sequence, resumable)) continue;
    cache_.resume(sequence, resumable);
    if (!make_room(index)) break;
    cache_.provide(sequence, plan);
    turns_.push_back({id, &sequence, sequence.cached});
  }
  if (std::ssize(turns_) <= places) return;
  std::ranges::sort(turns_, {},
                    [](const Turn& turn) { return std::pair(turn.sequence->last_turn, turn.id); });
  turns_.resize(places);
}

// Of prompts that arrive together and start alike, the oldest is read and the others wait for it.
bool Scheduler::waits_for_an_older(const Sequence& sequence, int64_t resumable) {
  const auto shareable =
      std::span(sequence.tokens).first(page_boundary(sequence.first_predicting()));
  if (resumable % page_tokens != 0 || resumable >= std::ssize(shareable)) return false;
  const std::string tree = sequence.owner.cache_tree();
  Sequence* leader = nullptr;
  int64_t longest = resumable;
  for (const Turn& turn : turns_) {
    if (turn.sequence->owner.cache_tree() != tree) continue;
    const auto differs = std::ranges::mismatch(shareable, turn.sequence->tokens).in1;
    const int64_t common = page_boundary(differs - shareable.begin());
    if (common <= std::max(longest, turn.sequence->cached)) continue;
    leader = turn.sequence;
    longest = common;
  }
  if (leader != nullptr) leader->expect_to_resume_at(longest);
  return leader != nullptr;
}

bool Scheduler::make_room(size_t place_in_line) {
  for (size_t last = line_.size() - 1; !cache_.can_provide(line_[place_in_line]->second); --last) {
    if (last == place_in_line) return false;
    Sequence& victim = line_[last]->second;
    if (victim.reused && !victim.pages.empty()) ++preemptions_;
    cache_.release(victim);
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
void Scheduler::divide(Budget& budget) {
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

// Drafts get only what nobody else has a use for.
void Scheduler::add_drafts(Budget budget, StepPlan& plan) {
  int64_t room = std::min(budget.tokens, budget.logit_rows);
  for (Turn& turn : turns_) {
    Sequence& sequence = *turn.sequence;
    if (turn.unread() > 0 || sequence.draft.empty()) continue;
    const int64_t begin = turn.end + sequence.cached_drafts;
    const int64_t length = std::min(std::ssize(sequence.draft), draft_room(sequence));
    const int64_t wanted = std::min(turn.end + length, begin + room);
    turn.end = std::max(begin, cache_.stretch(sequence, wanted, plan));
    room -= turn.end - begin;
  }
}

void Scheduler::Turn::extend(Budget& budget) {
  const int64_t first_with_logits = std::max(end, sequence->first_predicting());
  const int64_t new_end = std::min(
      {std::ssize(sequence->tokens), end + budget.tokens, first_with_logits + budget.logit_rows});
  budget.tokens -= new_end - end;
  budget.logit_rows -= std::max<int64_t>(0, new_end - first_with_logits);
  end = new_end;
}

void Scheduler::add_run(const Turn& turn, StepPlan& plan, std::vector<Prediction>& predicted) {
  Sequence& sequence = *turn.sequence;
  const int64_t begin = sequence.read();
  const int64_t length = std::ssize(sequence.tokens);
  const int64_t first_token = std::ssize(plan.tokens);
  const int64_t first_page = std::ssize(plan.pages);
  const int64_t end = cache_.add_run(sequence, turn.end, plan);
  plan.runs.push_back({.first_token = static_cast<int32_t>(first_token),
                       .tokens = static_cast<int32_t>(end - begin),
                       .position = static_cast<int32_t>(begin),
                       .first_page = static_cast<int32_t>(first_page)});
  planned_.push_back(turn.id);
  for (int64_t position = begin; position < end; ++position) {
    plan.tokens.push_back(sequence.token_at(position));
    plan.drafts += position >= length ? 1 : 0;
    if (position < sequence.first_predicting()) continue;
    plan.predicting.push_back(static_cast<int32_t>(first_token + position - begin));
    predicted.push_back({turn.id, position + 1});
  }
  count_adapter_rows(sequence.owner.adapter, plan);
  if (!sequence.reused) sequence.reused = begin;
  sequence.cached = std::min(end, length);
  sequence.drafted += end - sequence.cached - sequence.cached_drafts;
  sequence.cached_drafts = end - sequence.cached;
  sequence.awaits_token = end >= length;
  sequence.next_scored = std::max(sequence.next_scored, sequence.cached);
}

}  // namespace shardlm
