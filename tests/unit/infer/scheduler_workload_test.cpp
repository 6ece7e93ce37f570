// The scheduler under random traffic, with a stand-in for the KV cache.
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <random>
#include <set>

#include "infer/scheduler.h"

namespace shardlm {
namespace {

// Like real keys and values, a digest depends on its token and on all before it.
uint64_t digest_after(uint64_t before, int32_t token) {
  return (before * 0x9E3779B97F4A7C15U) + token + 1;
}

uint64_t digest_of(std::span<const int32_t> tokens) {
  uint64_t digest = 0;
  for (const int32_t token : tokens) {
    digest = digest_after(digest, token);
  }
  return digest;
}

class DigestCache {
 public:
  explicit DigestCache(int64_t pages) : slots_(pages * page_tokens) {}

  // Fills in the digest of each of the step's tokens.
  void run(const StepPlan& plan, std::vector<uint64_t>& digests) {
    std::multiset<int32_t> listed(plan.pages.begin(), plan.pages.end());
    for (const Run& run : plan.runs) {
      uint64_t digest = 0;
      for (int32_t position = 0; position < run.position + run.tokens; ++position) {
        const int32_t page = plan.pages.at(run.first_page + (position / page_tokens));
        Slot& slot = slots_.at((page * page_tokens) + (position % page_tokens));
        const bool is_new = position >= run.position;
        if (is_new) slot.token = plan.tokens.at(run.first_token + position - run.position);
        digest = digest_after(digest, slot.token);
        if (is_new) {
          ASSERT_EQ(listed.count(page), 1U) << "another run uses a page that this one writes";
          slot.digest = digest;
          digests.push_back(digest);
        }
        ASSERT_EQ(slot.digest, digest) << "a page was written after another prefix";
      }
    }
  }

 private:
  struct Slot {
    int32_t token = -1;
    uint64_t digest = 0;
  };

  std::vector<Slot> slots_;
};

struct Events {
  int64_t reused_tokens = 0;
  int64_t preemptions = 0;
  int64_t cancellations = 0;
};

class Workload {
 public:
  Workload(int seed, int64_t depth, Events& events)
      : random_(seed), depth_(depth), events_(events) {}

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
      ASSERT_EQ(scheduler_.pool().used(), held_pages());
    }
    EXPECT_EQ(scheduler_.free_pages(), pages_);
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
    std::vector<int32_t> prompt(up_to(190), static_cast<int32_t>(up_to(2)));
    if (up_to(2) == 1) prompt[up_to(std::ssize(prompt)) - 1] = 3;
    const bool scores_prompt = up_to(8) == 1;
    const int64_t length = std::ssize(prompt);
    open_[scheduler_.add(prompt, scores_prompt)] = {scores_prompt ? 1 : length,
                                                    length + up_to(255 - length)};
  }

  // As through a ring of stages, a step's results come once `depth_` steps are under way.
  void step() {
    StepPlan plan;
    scheduler_.plan_step(plan, predicted_, depth_);
    ASSERT_FALSE(plan.empty() && under_way_.empty());
    ASSERT_LE(std::ssize(plan.tokens), limits_.tokens);
    ASSERT_LE(std::ssize(plan.runs), limits_.sequences);
    ASSERT_LE(std::ssize(predicted_), limits_.sequences);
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
  }

  void take(const Prediction& prediction, uint64_t digest) {
    const auto [id, position] = prediction;
    const Sequence& sequence = scheduler_.sequence(id);
    ASSERT_EQ(position, open_.at(id).next_position++);
    ASSERT_EQ(digest, digest_of(std::span(sequence.tokens).first(position)));
    if (position < std::ssize(sequence.tokens)) return;
    // As in greedy decoding, sequences that are alike go on alike.
    scheduler_.append(id, static_cast<int32_t>(digest % 1000));
    if (position == open_.at(id).last_position) remove(id);
  }

  void remove(SequenceId id) {
    events_.reused_tokens += scheduler_.sequence(id).reused.value_or(0);
    scheduler_.remove(id);
    open_.erase(id);
  }

  int64_t held_pages() const {
    std::set<int32_t> pages;
    for (const auto& [id, progress] : open_) {
      pages.insert(scheduler_.sequence(id).pages.begin(), scheduler_.sequence(id).pages.end());
    }
    return std::ssize(pages);
  }

  std::mt19937 random_;
  int64_t depth_;
  Events& events_;
  int64_t pages_ = 3 + up_to(12);
  StepLimits limits_{.tokens = up_to(200), .sequences = up_to(8)};
  Scheduler scheduler_{limits_, {pages_, up_to(pages_)}};
  DigestCache cache_{pages_};
  std::map<SequenceId, Progress> open_;
  std::vector<Prediction> predicted_;
  std::deque<std::vector<uint64_t>> under_way_;
};

TEST(Scheduler, WithTooFewPagesEverySequenceEndsSeesOnlyItsOwnTokensAndLeaksNoPage) {
  Events events;
  for (int seed = 0; seed < 90; ++seed) {
    SCOPED_TRACE(seed);
    ASSERT_NO_FATAL_FAILURE(Workload(seed, seed < 60 ? 1 : 2 + (seed % 3), events).run());
  }
  EXPECT_GT(events.reused_tokens, 100 * page_tokens);
  EXPECT_GT(events.preemptions, 100);
  EXPECT_GT(events.cancellations, 100);
}

}  // namespace
}  // namespace shardlm
