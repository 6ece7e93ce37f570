#include "runtime/auto_split.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <numeric>

#include "base/parsing.h"
#include "base/split.h"

namespace shardlm {
namespace {

using testing::ElementsAre;
using Numbers = std::vector<double>;

Numbers any_numbers(size_t count, int least, int most) {
  const auto picked = *rc::gen::container<std::vector<int>>(
      count, rc::gen::resize(rc::kNominalSize, rc::gen::inRange(least, most + 1)));
  return {picked.begin(), picked.end()};
}

// Each rank needs `fixed`, and one more for each of the items that it is dealt.
Fullness dealing(int64_t items, double fixed, const Numbers& room) {
  return [=](const Numbers& shares) {
    const Split split = Split::weighted(items, shares);
    Numbers fullness(room.size());
    for (int rank = 0; rank < split.parts(); ++rank) {
      fullness[rank] = (fixed + static_cast<double>(split.share(rank).size())) / room[rank];
    }
    return fullness;
  };
}

TEST(AutoShares, FollowTheSpeeds) {
  EXPECT_THAT(shares_by_speed(Numbers{104e9, 200e9, 50e9}), ElementsAre(0.52, 1, 0.25));
  EXPECT_THAT(shares_by_speed(Numbers{1e15, 1}), ElementsAre(1, 0.01));
}

TEST(AutoShares, LikeRanksGetLikeShares) {
  EXPECT_THAT(shares_by_speed(Numbers{100, 88, 95}), ElementsAre(1, 1, 1));
  EXPECT_THAT(shares_by_speed(Numbers{100, 50, 103, 54}), ElementsAre(1, 0.5, 1, 0.5));
}

RC_GTEST_PROP(AutoShares, AFasterRankNeverGetsLess, ()) {
  const Numbers speeds = any_numbers(*rc::gen::inRange(1, 12), 1, 1000);
  const Numbers shares = shares_by_speed(speeds);
  RC_ASSERT(std::ranges::max(shares) == 1);
  for (size_t rank = 0; rank < speeds.size(); ++rank) {
    for (size_t other = 0; other < speeds.size(); ++other) {
      if (speeds[rank] >= speeds[other]) RC_ASSERT(shares[rank] >= shares[other]);
    }
  }
}

TEST(AutoShares, ASplitThatFitsStays) {
  const FittedShares fitted = fit_shares({1, 0.5}, dealing(900, 10, {700, 400}));
  EXPECT_TRUE(fitted.fits);
  EXPECT_THAT(fitted.shares, ElementsAre(1, 0.5));
}

TEST(AutoShares, AFullRankKeepsNearlyAllThatItHasRoomFor) {
  const Fullness fullness = dealing(1000, 50, {250, 5000, 5000});
  const FittedShares fitted = fit_shares({1, 1, 0.5}, fullness);
  EXPECT_TRUE(fitted.fits);
  EXPECT_GT(fullness(fitted.shares)[0], 0.94);
  EXPECT_EQ(fitted.shares[1], 2 * fitted.shares[2]);
}

TEST(AutoShares, WholeLayersMoveToo) {
  const FittedShares fitted = fit_shares({1, 1, 1}, dealing(16, 0.5, {2.6, 12, 3.6}));
  ASSERT_TRUE(fitted.fits);
  EXPECT_EQ(Split::weighted(16, fitted.shares).share(1), (Range{2, 13}));
}

RC_GTEST_PROP(AutoShares, FitExactlyIfThereIsRoomInAll, ()) {
  constexpr double fixed = 500;
  const size_t ranks = *rc::gen::inRange(1, 9);
  const Numbers room = any_numbers(ranks, 2000, 50'000);
  const double capacity =
      std::reduce(room.begin(), room.end()) - (fixed * static_cast<double>(ranks));
  const Numbers shares = shares_by_speed(any_numbers(ranks, 1, 20));

  const Fullness tight = dealing(static_cast<int64_t>(0.98 * capacity), fixed, room);
  const FittedShares fitted = fit_shares(shares, tight);
  RC_ASSERT(fitted.fits);
  RC_ASSERT(std::ranges::max(tight(fitted.shares)) <= 1);
  RC_ASSERT(!fit_shares(shares, dealing(static_cast<int64_t>(capacity) + 1, fixed, room)).fits);

  const std::string printed = split_flag(fitted.shares);
  Numbers parsed;
  for (const auto share :
       split_at_commas(std::string_view(printed).substr(printed.find(' ') + 1))) {
    parsed.push_back(parse_real(share, {1e-6, 1e6}));
  }
  RC_ASSERT(parsed == fitted.shares);
}

}  // namespace
}  // namespace shardlm
