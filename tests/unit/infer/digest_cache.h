// A stand-in for what the layers remember, in integers. It fails the test if a step reads anything
// but what its own sequence's tokens would have left.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <span>

#include "infer/cache/cache_size.h"
#include "infer/step/step_plan.h"

namespace shardlm {

// Like real keys, values and states, a digest depends on its token and on all before it.
inline uint64_t digest_after(uint64_t before, int32_t token) {
  return (before * 0x9E3779B97F4A7C15U) + token + 1;
}

class DigestCache {
 public:
  DigestCache(CacheShape shape, CacheSize size)
      : shape_(shape),
        slots_(size.pages * page_tokens),
        window_slots_(size.window_pages * page_tokens),
        states_(size.states, {0}) {}

  // Fills in the digest of each of the step's tokens.
  void run(const StepPlan& plan, std::vector<uint64_t>& digests) {
    for (size_t index = 0; index < plan.runs.size(); ++index) {
      // Of the sequence's first 0, 1, 2, ... tokens.
      std::vector<uint64_t> prefixes{0};
      attend(plan, plan.runs[index], prefixes);
      if (shape_.window) attend_locally(plan, index, prefixes);
      if (shape_.is_recurrent) recur(plan, index, prefixes);
      if (testing::Test::HasFatalFailure()) return;
      digests.insert(digests.end(), prefixes.end() - plan.runs[index].tokens, prefixes.end());
    }
  }

 private:
  struct Slot {
    int32_t token = -1;
    uint64_t digest = 0;
  };

  void attend(const StepPlan& plan, const Run& run, std::vector<uint64_t>& prefixes) {
    for (int32_t position = 0; position < run.position + run.tokens; ++position) {
      const int32_t page = plan.pages.at(run.first_page + (position / page_tokens));
      Slot& slot = slots_.at((page * page_tokens) + (position % page_tokens));
      if (position >= run.position) {
        ASSERT_EQ(std::ranges::count(plan.pages, page), 1) << "another run uses a written page";
        slot.token = plan.tokens.at(run.first_token + position - run.position);
        slot.digest = digest_after(prefixes.back(), slot.token);
      }
      prefixes.push_back(digest_after(prefixes.back(), slot.token));
      ASSERT_EQ(slot.digest, prefixes.back()) << "a page was written after another prefix";
    }
  }

  void attend_locally(const StepPlan& plan, size_t index, std::span<const uint64_t> prefixes) {
    const Run& run = plan.runs[index];
    const int64_t first_seen = std::max<int64_t>(0, run.position + 1 - shape_.window->tokens);
    for (int64_t position = first_seen; position + 1 < std::ssize(prefixes); ++position) {
      const int32_t page =
          plan.window_pages.at(plan.window_origins.at(index) + (position / page_tokens));
      uint64_t& slot = window_slots_.at((page * page_tokens) + (position % page_tokens));
      if (position >= run.position) {
        ASSERT_EQ(std::ranges::count(plan.window_pages, page), 1) << "a written page is shared";
        slot = prefixes[position + 1];
      }
      ASSERT_EQ(slot, prefixes[position + 1]) << "a window holds another prefix";
    }
  }

  void recur(const StepPlan& plan, size_t index, std::span<const uint64_t> prefixes) {
    const Run& run = plan.runs[index];
    const StateRun& own = plan.state_runs.at(index);
    ASSERT_EQ(own.source == no_slot ? 0 : states_.at(own.source).at(own.replayed),
              prefixes[run.position]);
    ASSERT_LE(own.tentative, std::min<int64_t>(max_tentative_tokens, own.replayed + run.tokens));
    for (const StateRun& other : plan.state_runs) {
      if (&other == &own) continue;
      const std::set used{other.source, other.target, other.saved};
      ASSERT_FALSE(used.contains(own.target) || (own.saved != no_slot && used.contains(own.saved)));
    }
    states_.at(own.target).assign(prefixes.end() - 1 - own.tentative, prefixes.end());
    if (own.saved == no_slot) return;
    ASSERT_TRUE(own.saved != own.source && own.saved != own.target);
    ASSERT_TRUE(own.saved_after >= 1 && own.saved_after <= run.tokens - own.tentative);
    states_.at(own.saved) = {prefixes[run.position + own.saved_after]};
  }

  CacheShape shape_;
  std::vector<Slot> slots_;
  std::vector<uint64_t> window_slots_;
  // After the settled tokens, and then after each of the journal's.
  std::vector<std::vector<uint64_t>> states_;
};

}  // namespace shardlm
