// The scheduler under random traffic, with a stand-in for the cache.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <deque>
#include <functional>
#include <random>
#include <set>
#include <utility>

#include "digest_cache.h"
#include "infer/schedule/scheduler.h"

namespace shardlm {
namespace {

uint64_t digest_of(std::span<const int32_t> tokens) {
  uint64_t digest = 0;
  for (const int32_t token : tokens) {
    digest = digest_after(digest, token);
  }
  return digest;
}

struct Events {
  int64_t reused_tokens = 0;
  int64_t preemptions = 0;
  int64_t cancellations = 0;
  int64_t accepted = 0;
  int64_t rejected = 0;
};

class Workload {
 public:
  Workload(int seed, CacheShape shape, int64_t longest, Events& events)
      : random_(seed),
        depth_(seed % 3 == 0 ? 2 + (seed % 4) : 1),
        groups_(seed % 2 == 0 ? 1 : 12),
        shape_(shape),
        longest_(longest),
        events_(events) {}

  void run() {
    for (int arrivals = 16; arrivals > 0 || !open_.empty();) {
      for (; arrivals > 0 && (open_.empty() || up_to(6) == 1); --arrivals) {
        arrive();
      }
      ASSERT_NO_FATAL_FAILURE(step());
      if (!open_.empty() && up_to(100) == 1) {
        remove(std::next(open_.begin(), up_to(std::ssize(open_)) - 1)->first);
        ++events_.cancellations;
      }
      ASSERT_EQ(scheduler_.cache().used(), held());
    }
    EXPECT_EQ(scheduler_.cache().used(), CacheSize{});
    events_.preemptions += scheduler_.preemptions();
  }

 private:
  struct Progress {
    int64_t next_position = 0;
    int64_t last_position = 0;
  };

  int64_t up_to(int64_t most) { return 1 + static_cast<int64_t>(random_() % most); }

  // Prompts repeat one token, but for one other, so that they share prefixes of any length.
  void arrive() {
    std::vector<int32_t> prompt(up_to(longest_ - 65), static_cast<int32_t>(up_to(2)));
    if (up_to(2) == 1) prompt[up_to(std::ssize(prompt)) - 1] = 3;
    const bool scores_prompt = up_to(8) == 1;
    const int64_t length = std::ssize(prompt);
    open_[scheduler_.add(prompt, scores_prompt, {.group = up_to(groups_)})] = {
        scores_prompt ? 1 : length, length + up_to(std::min<int64_t>(200, longest_ - length))};
  }

  // As through a ring of stages, a step's results come once `depth_` steps are under way.
  void step() {
    StepPlan plan;
    scheduler_.plan_step(plan, predicted_, depth_);
    ASSERT_FALSE(plan.empty() && under_way_.empty());
    ASSERT_LE(std::ssize(plan.tokens), limits_.tokens);
    ASSERT_LE(std::ssize(plan.runs), limits_.sequences);
    ASSERT_LE(std::ssize(predicted_), limits_.logit_rows());
    if (!plan.empty()) {
      std::vector<uint64_t> digests;
      ASSERT_NO_FATAL_FAILURE(cache_.run(plan, digests));
      std::vector<uint64_t>& results = under_way_.emplace_back();
      for (const int32_t token : plan.predicting) {
        results.push_back(digests.at(token));
      }
    }
    if (!plan.empty() && std::ssize(under_way_) < depth_) return;
    for (const uint64_t digest : under_way_.front()) {
      if (open_.contains(predicted_.front().sequence)) take(predicted_.front(), digest);
      predicted_.erase(predicted_.begin());
    }
    under_way_.pop_front();
    for (const SequenceId id : std::exchange(sampled_, {})) {
      if (open_.contains(id) && limits_.spare_rows > 0) draft(id);
    }
  }

  // Most of its tokens are right.
  void draft(SequenceId id) {
    const std::vector<int32_t>& tokens = scheduler_.sequence(id).tokens;
    uint64_t digest = digest_of(tokens);
    const int64_t room = open_.at(id).last_position - std::ssize(tokens);
    for (int64_t left = std::min(room, up_to(12) - 1); left > 0; --left) {
      const auto token = static_cast<int32_t>(up_to(6) == 1 ? 1000 : digest % 1000);
      scheduler_.propose(id, token);
      digest = digest_after(digest, token);
    }
  }

  void take(const Prediction& prediction, uint64_t digest) {
    const auto [id, position] = prediction;
    const Sequence& sequence = scheduler_.sequence(id);
    if (position >= std::ssize(sequence.tokens) && !sequence.awaits_token) return;
    ASSERT_EQ(position, open_.at(id).next_position++);
    ASSERT_EQ(digest, digest_of(std::span(sequence.tokens).first(position)));
    if (position < std::ssize(sequence.tokens)) return;
    // As in greedy decoding, sequences that are alike go on alike.
    scheduler_.append(id, static_cast<int32_t>(digest % 1000));
    sampled_.insert(id);
    if (position == open_.at(id).last_position) remove(id);
  }

  void remove(SequenceId id) {
    events_.reused_tokens += scheduler_.sequence(id).reused.value_or(0);
    events_.accepted += scheduler_.sequence(id).accepted;
    events_.rejected += scheduler_.sequence(id).drafted - scheduler_.sequence(id).accepted;
    scheduler_.remove(id);
    open_.erase(id);
  }

  CacheSize held() const {
    std::set<int32_t> pages;
    std::set<int32_t> window_pages;
    std::set<int32_t> states{no_slot};
    for (const auto& [id, progress] : open_) {
      const Sequence& sequence = scheduler_.sequence(id);
      pages.insert(sequence.pages.begin(), sequence.pages.end());
      window_pages.insert(sequence.window.pages.begin(), sequence.window.pages.end());
      states.insert({sequence.states.own, sequence.states.source, sequence.states.saved});
    }
    return {std::ssize(pages), std::ssize(window_pages), std::ssize(states) - 1};
  }

  // From the least with which one sequence can go on.
  CacheSize any_size() {
    return {(longest_ / page_tokens) + up_to(12),
            shape_.window ? shape_.window->pages() - 1 + up_to(16) : 0, up_to(10)};
  }

  std::mt19937 random_;
  int64_t depth_;
  int64_t groups_;
  CacheShape shape_;
  int64_t longest_;
  Events& events_;
  CacheSize size_ = any_size();
  StepLimits limits_{.tokens = up_to(200), .sequences = up_to(8), .spare_rows = 5 * (up_to(4) - 1)};
  Scheduler scheduler_{limits_,
                       {shape_, size_, {up_to(size_.pages), up_to(16) - 1, up_to(10) - 1}}};
  DigestCache cache_{shape_, size_};
  std::map<SequenceId, Progress> open_;
  std::vector<Prediction> predicted_;
  std::set<SequenceId> sampled_;
  std::deque<std::vector<uint64_t>> under_way_;
};

void expect_sound_under_pressure(int seeds, int64_t longest,
                                 const std::function<CacheShape(int seed)>& shape_for) {
  Events events;
  for (int seed = 0; seed < seeds; ++seed) {
    SCOPED_TRACE(seed);
    ASSERT_NO_FATAL_FAILURE(Workload(seed, shape_for(seed), longest, events).run());
  }
  EXPECT_GT(events.reused_tokens, 100 * page_tokens);
  EXPECT_GT(events.preemptions, seeds);
  EXPECT_GT(events.cancellations, seeds);
  EXPECT_GT(events.accepted, 100 * seeds);
  EXPECT_GT(events.rejected, 100 * seeds);
}

Window window_for(int seed) {
  constexpr std::array sizes{1, 2, 23, 64, 65, 66, 130};
  return {sizes.at(seed % sizes.size())};
}

TEST(Scheduler, WithTooFewPagesEverySequenceEndsSeesOnlyItsOwnTokensAndLeaksNoPage) {
  expect_sound_under_pressure(90, 255, [](int) { return CacheShape{}; });
}

TEST(Scheduler, WithTooFewSlotsEveryRunStartsFromItsOwnState) {
  expect_sound_under_pressure(50, 383, [](int) { return CacheShape{.is_recurrent = true}; });
}

TEST(Scheduler, WithTooFewWindowPagesEveryRunSeesItsOwnWindow) {
  expect_sound_under_pressure(56, 447,
                              [](int seed) { return CacheShape{window_for(seed), seed % 4 == 0}; });
}

}  // namespace
}  // namespace shardlm
