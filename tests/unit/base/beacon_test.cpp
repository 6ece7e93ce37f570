#include "base/beacon.h"

#include <gtest/gtest.h>

#include <array>
#include <thread>

namespace shardlm {
namespace {

using namespace std::chrono_literals;

class BeaconTest : public testing::TestWithParam<WaitStyle> {};

TEST_P(BeaconTest, AWaitEndsAtTheTargetOrTheTimeout) {
  Beacon beacon;
  beacon.advance();
  EXPECT_TRUE(beacon.wait_for(0, GetParam(), 0s));
  EXPECT_TRUE(beacon.wait_for(1, GetParam(), 0s));
  EXPECT_FALSE(beacon.wait_for(2, GetParam(), 3ms));
}

TEST_P(BeaconTest, ATargetFromBeforeTheCounterWrappedIsReached) {
  Beacon beacon;
  EXPECT_TRUE(beacon.wait_for(UINT32_MAX, GetParam(), 0s));
}

TEST_P(BeaconTest, OneAdvanceWakesEverySleeper) {
  Beacon beacon;
  int message = 0;
  std::array<std::jthread, 3> sleepers;
  for (std::jthread& sleeper : sleepers) {
    sleeper = std::jthread([&] {
      beacon.wait(1, GetParam());
      EXPECT_EQ(message, 7);
    });
  }
  std::this_thread::sleep_for(10ms);
  message = 7;
  beacon.advance();
}

TEST_P(BeaconTest, TwoThreadsTakeTurnsWithoutMissingOne) {
  constexpr uint32_t turns = 200;
  Beacon beacon;
  uint32_t taken = 0;
  const auto play = [&](uint32_t first) {
    for (uint32_t turn = first; turn < turns; turn += 2) {
      beacon.wait(turn, GetParam());
      EXPECT_EQ(taken++, turn);
      beacon.advance();
    }
  };
  const std::jthread other(play, 1);
  play(0);
}

INSTANTIATE_TEST_SUITE_P(Styles, BeaconTest, testing::Values(WaitStyle::spin, WaitStyle::yield));

}  // namespace
}  // namespace shardlm
