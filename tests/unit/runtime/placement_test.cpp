#include "runtime/placement.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

#include "runtime/host_cpus.h"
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

std::vector<Core> on_nodes(const std::vector<int>& counts) {
  std::vector<Core> list;
  for (int node = 0; node < std::ssize(counts); ++node) {
    for (Core core : cores(static_cast<int>(list.size()), counts[node])) {
      core.node = node;
      list.push_back(core);
    }
  }
  return list;
}

TEST(Placement, KeepsEachRankOnOneNodeAndUsesEveryNode) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    std::vector<int> counts(1 + (random() % 4));
    std::ranges::generate(counts, [&] { return 1 + (random() % 9); });
    const std::vector<Core> all = on_nodes(counts);
    const Host host(counts.size() + (random() % all.size()), all);
    std::vector<int> nodes;
    std::set<int> taken;
    for (int rank = 0; rank < std::ssize(host); ++rank) {
      const Placement placement = place_rank(host, rank, unset, unset);
      ASSERT_EQ(placement.nodes.size(), 1);
      nodes.push_back(placement.nodes.front());
      EXPECT_TRUE(host.size() > all.size() || std::ssize(placement.cores) == placement.threads);
      for (const int cpu : placement.cores) {
        EXPECT_EQ(all[cpu].node, nodes.back());
        EXPECT_TRUE(taken.insert(cpu).second);
      }
    }
    EXPECT_TRUE(std::ranges::is_sorted(nodes));
    EXPECT_EQ(std::set(nodes.begin(), nodes.end()).size(), counts.size());
  }
}

TEST(Placement, GivesALargerNodeMoreRanks) {
  const Host host(4, on_nodes({6, 2}));
  EXPECT_THAT(place_rank(host, 2, unset, unset).cores, ElementsAre(4, 5));
  EXPECT_THAT(place_rank(host, 3, unset, unset).cores, ElementsAre(6, 7));
}

TEST(Placement, SpreadsFewerRanksThanNodesOverAllOfThem) {
  const Placement alone = place_rank(Host(1, on_nodes({2, 2})), 0, unset, unset);
  EXPECT_THAT(alone.cores, ElementsAre(0, 1, 2, 3));
  EXPECT_THAT(alone.nodes, ElementsAre(0, 1));
  EXPECT_THAT(place_rank(Host(2, on_nodes({2, 2, 2, 2})), 1, unset, unset).nodes,
              ElementsAre(2, 3));
}

TEST(Placement, LeavesTheNodeOfOneSmallRankToTheKernel) {
  EXPECT_THAT(place_rank(Host(1, on_nodes({8, 8})), 0, unset, 4).nodes, IsEmpty());
  EXPECT_THAT(place_rank(Host(2, on_nodes({8, 8})), 1, unset, 2).nodes, ElementsAre(1));
}

TEST(Placement, CrossesNodesRatherThanCrowdOneWithTheThreadsAskedFor) {
  const Placement middle = place_rank(Host(3, on_nodes({3, 3})), 1, unset, 2);
  EXPECT_THAT(middle.cores, ElementsAre(2, 3));
  EXPECT_THAT(middle.nodes, ElementsAre(0, 1));
}

TEST(Placement, TakesTheNodeThatTheLauncherChose) {
  const std::vector<Core> all = on_nodes({2, 2});
  const Host host{{all[2], all[3]}, {all[0], all[1]}};
  EXPECT_THAT(place_rank(host, 0, unset, unset).nodes, ElementsAre(1));
}

TEST(Placement, StartsARankForEachNodeThatTheQuotaPaysFor) {
  EXPECT_EQ(count_node_ranks(on_nodes({2, 2, 2}), unset), 3);
  EXPECT_EQ(count_node_ranks(on_nodes({2, 2, 2}), 2.5), 2);
  EXPECT_EQ(count_node_ranks(on_nodes({2, 2, 2}), 0.5), 1);
  EXPECT_EQ(count_node_ranks(cores(0, 4), unset), 1);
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
