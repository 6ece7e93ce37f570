#include "cli/placement.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>

#include "cli/host_cpus.h"
#include "support/temp_dir.h"

namespace shardlm {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using Host = std::vector<std::vector<Core>>;

constexpr std::nullopt_t unset = std::nullopt;

std::vector<Core> cores(int first, int count, int cpu_offset = 0) {
  std::vector<Core> list;
  for (int id = first; id < first + count; ++id) {
    list.push_back({.id = id, .cpu = id + cpu_offset});
  }
  return list;
}

void expect_crowded(const Placement& placement, int threads) {
  EXPECT_EQ(placement.threads, threads);
  EXPECT_THAT(placement.cores, IsEmpty());
  EXPECT_EQ(placement.wait_style, WaitStyle::yield);
}

TEST(Placement, GivesEveryThreadACoreOfItsOwnWheneverThereAreEnough) {
  for (int count = 1; count <= 24; ++count) {
    for (int ranks = 1; ranks <= count; ++ranks) {
      const Host host(ranks, cores(0, count));
      std::set<int> taken;
      for (int rank = 0; rank < ranks; ++rank) {
        const Placement placement = place_rank(host, rank, unset, unset);
        EXPECT_EQ(placement.threads, count / ranks);
        EXPECT_EQ(placement.wait_style, WaitStyle::spin);
        taken.insert(placement.cores.begin(), placement.cores.end());
      }
      EXPECT_EQ(std::ssize(taken), count / ranks * ranks) << ranks << " ranks on " << count;
    }
  }
}

TEST(Placement, NeitherBindsNorSpinsWithMoreThreadsThanCores) {
  expect_crowded(place_rank(Host(7, cores(0, 2)), 6, unset, unset), 1);
  expect_crowded(place_rank(Host(2, cores(0, 4)), 0, unset, 3), 3);
}

TEST(Placement, LeavesAJobOnPartOfTheHostUnbound) {
  const Placement placement = place_rank(Host(2, cores(0, 16)), 1, unset, 4);
  EXPECT_THAT(placement.cores, IsEmpty());
  EXPECT_EQ(placement.wait_style, WaitStyle::spin);
}

TEST(Placement, KeepsWithinTheLaunchersBinding) {
  const Host sockets{cores(0, 4), cores(4, 4), cores(0, 4), cores(4, 4)};
  EXPECT_THAT(place_rank(sockets, 1, unset, unset).cores, ElementsAre(4, 5));
  EXPECT_THAT(place_rank(sockets, 2, unset, unset).cores, ElementsAre(2, 3));
}

TEST(Placement, SeesThatTwoHardwareThreadsShareACore) {
  expect_crowded(place_rank(Host{cores(0, 1), cores(0, 1, 8)}, 1, unset, unset), 1);
}

TEST(Placement, DoesNotBindWhereBindingsPartlyOverlap) {
  expect_crowded(place_rank(Host{cores(0, 4), cores(2, 4)}, 0, unset, unset), 2);
}

TEST(Placement, RunsNoMoreThreadsThanTheQuotaPaysFor) {
  const Host host(2, cores(0, 64));
  EXPECT_EQ(place_rank(host, 0, 6.5, unset).threads, 3);
  EXPECT_THAT(place_rank(host, 0, 6.5, unset).cores, IsEmpty());
  expect_crowded(place_rank(host, 0, 0.5, unset), 1);
}

TEST(CpuQuota, IsTheTightestOfTheNestedCgroups) {
  const TempDir root;
  EXPECT_EQ(cpu_quota(root.path()), unset);
  root.write("proc/self/cgroup", "0::/outer/inner\n");
  root.write("sys/fs/cgroup/outer/inner/cpu.max", "max 100000\n");
  EXPECT_EQ(cpu_quota(root.path()), unset);
  root.write("sys/fs/cgroup/cpu.max", "800000 100000\n");
  root.write("sys/fs/cgroup/outer/cpu.max", "250000 100000\n");
  EXPECT_EQ(cpu_quota(root.path()), 2.5);
}

TEST(CpuQuota, IsReadFromAVersion1ContainersMount) {
  const TempDir root;
  root.write("proc/self/cgroup", "5:cpuset:/docker/abc\n4:cpu,cpuacct:/docker/abc\n");
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(cpu_quota(root.path()), unset);
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "300000\n");
  EXPECT_EQ(cpu_quota(root.path()), 3.0);
}

}  // namespace
}  // namespace shardlm
