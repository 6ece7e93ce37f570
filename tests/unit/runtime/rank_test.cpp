#include "runtime/rank.h"

#include <gmock/gmock.h>

namespace shardlm {
namespace {

TEST(CutSettings, NarrowsToTheSharesOfTheRanksThatRemainAndToStagesOfTheSameSize) {
  const CutSettings cut{.split = {1, 2, 3, 4, 5, 6}, .stages = 3};
  const CutSettings narrowed = cut.narrowed(std::vector{0, 1, 4, 5}, 6);
  EXPECT_THAT(narrowed.shares(4), testing::ElementsAre(1, 2, 5, 6));
  EXPECT_EQ(narrowed.stages, 2);
  EXPECT_EQ(cut.narrowed(std::vector{1}, 6).stages, 1);
}

TEST(OpenRank, KeepsTheArithmeticOfAnEarlierJob) {
  const auto communicator = single_communicator();
  const auto device_for = [&](ComputeSettings compute) {
    compute.is_placed = false;
    return open_rank(*communicator, {}, compute, {}).device->description();
  };
  EXPECT_EQ(device_for({.arithmetic = Arithmetic::portable}),
            device_for({.isa = best_isa_for(Arithmetic::portable)}));
}

}  // namespace
}  // namespace shardlm
