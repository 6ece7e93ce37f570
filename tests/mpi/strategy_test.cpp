#include "train/sharding/strategy.h"

#include <gtest/gtest.h>

#include <array>
#include <vector>

#include "comm/mpi/mpi_communicator.h"
#include "device/cpu/cpu_device.h"

namespace shardlm {
namespace {

class Strategies : public testing::TestWithParam<StrategyKind> {
 protected:
  void SetUp() override {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    TrainSettings settings;
    settings.execution.strategy = GetParam();
    // With the thread that clean_up() has to end, and without.
    settings.execution.overlap = GetParam() == StrategyKind::fsdp;
    strategy = make_strategy(settings, *world, *device, std::vector(ranks, 1.0));
    strategy->init();
  }

  void TearDown() override {
    strategy->clean_up();
    // The communicator is its owner's again.
    world->barrier();
  }

  int rank = 0;
  int ranks = 0;
  std::unique_ptr<Communicator> world = mpi_communicator(MPI_COMM_WORLD);
  std::unique_ptr<Device> device = open_cpu_device({});
  std::unique_ptr<Strategy> strategy;
};

TEST_P(Strategies, KnowTheirPlaceInAJobOnOneHost) {
  EXPECT_EQ(strategy->rank(), rank);
  EXPECT_EQ(strategy->local_rank(), rank);
  EXPECT_EQ(strategy->world_size(), ranks);
  EXPECT_EQ(strategy->is_main_worker(), rank == 0);
}

TEST_P(Strategies, GatherPartsOfAnySizeInRankOrder) {
  std::vector<int> expected;
  for (int other = 0; other < ranks; ++other) {
    expected.insert(expected.end(), other, other);
  }
  EXPECT_EQ(gather_values<int>(*strategy, std::vector(rank, rank)), expected);
}

TEST_P(Strategies, BroadcastTheMainWorkersBytes) {
  std::array values{rank + 7, rank - 7};
  strategy->broadcast(std::as_writable_bytes(std::span(values)));
  EXPECT_EQ(values, (std::array{7, -7}));
}

INSTANTIATE_TEST_SUITE_P(Mpi, Strategies, testing::ValuesIn(all_strategies));

}  // namespace
}  // namespace shardlm
