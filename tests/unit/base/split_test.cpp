#include "base/split.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <cmath>
#include <numeric>

namespace shardlm {
namespace {

TEST(Split, LeavesSharesEmptyWhenItemsRunOut) {
  const Split split = Split::even(2, 3);
  EXPECT_EQ(split.share(0), (Range{0, 1}));
  EXPECT_TRUE(split.share(1).empty());
  EXPECT_EQ(split.share(2), (Range{1, 2}));
}

TEST(Split, GivesUpTheGranuleWhenThereAreTooFew) {
  EXPECT_EQ(Split::even(48, 2, 16).share(0), (Range{0, 32}));
  EXPECT_EQ(Split::even(48, 4, 16).share(0), (Range{0, 12}));
}

RC_GTEST_PROP(Split, CoversEveryItemOnceAndInProportion, ()) {
  const auto count = *rc::gen::inRange<int64_t>(0, 5000);
  const auto granule = *rc::gen::element<int64_t>(1, 16, 64);
  const auto weights = *rc::gen::nonEmpty(
      rc::gen::container<std::vector<double>>(rc::gen::cast<double>(rc::gen::inRange(1, 10))));
  const double total_weight = std::accumulate(weights.begin(), weights.end(), 0.0);

  const Split split = Split::weighted(count, weights, granule);
  RC_ASSERT(split.share(0).begin == 0);
  RC_ASSERT(split.total() == count);
  for (int part = 0; part < split.parts(); ++part) {
    const double due = static_cast<double>(count) * weights[part] / total_weight;
    const auto size = static_cast<double>(split.share(part).size());
    RC_ASSERT(size >= 0);
    RC_ASSERT(std::abs(size - due) < 2.0 * static_cast<double>(granule));
  }
}

}  // namespace
}  // namespace shardlm
