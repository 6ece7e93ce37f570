#include "base/waitable_counter.h"

#include <gtest/gtest.h>

#include <array>
#include <thread>

namespace shardlm {
namespace {

using namespace std::chrono_literals;

class WaitableCounterTest : public testing::TestWithParam<WaitStyle> {};

TEST_P(WaitableCounterTest, AWaitEndsAtTheTargetOrTheTimeout) {
  WaitableCounter counter;
  counter.advance();
  EXPECT_TRUE(counter.wait_for(0, GetParam(), 0s));
  EXPECT_TRUE(counter.wait_for(1, GetParam(), 0s));
  EXPECT_FALSE(counter.wait_for(2, GetParam(), 3ms));
}

TEST_P(WaitableCounterTest, ATargetFromBeforeTheCounterWrappedIsReached) {
  WaitableCounter counter;
  EXPECT_TRUE(counter.wait_for(UINT32_MAX, GetParam(), 0s));
}

TEST_P(WaitableCounterTest, OneAdvanceWakesEverySleeper) {
  WaitableCounter counter;
  int message = 0;
  std::array<std::jthread, 3> sleepers;
  for (std::jthread& sleeper : sleepers) {
    sleeper = std::jthread([&] {
      counter.wait(1, GetParam());
      EXPECT_EQ(message, 7);
    });
  }
  std::this_thread::sleep_for(10ms);
  message = 7;
  counter.advance();
}

TEST_P(WaitableCounterTest, TwoThreadsTakeTurnsWithoutMissingOne) {
  constexpr uint32_t turns = 200;
  WaitableCounter counter;
  uint32_t taken = 0;
  const auto play = [&](uint32_t first) {
    for (uint32_t turn = first; turn < turns; turn += 2) {
      counter.wait(turn, GetParam());
      EXPECT_EQ(taken++, turn);
      counter.advance();
    }
  };
  const std::jthread other(play, 1);
  play(0);
}

INSTANTIATE_TEST_SUITE_P(Styles, WaitableCounterTest,
                         testing::Values(WaitStyle::spin, WaitStyle::yield));

}  // namespace
}  // namespace shardlm
