#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <numeric>
#include <set>

#include "measure/doctor/advice.h"
#include "support/temp_dir.h"

namespace shardlm {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Pairs = std::vector<RankPair>;

NetworkInterface adapter(const std::string& name, int64_t megabits_per_s) {
  return {.name = name, .megabits_per_s = megabits_per_s, .mtu = 1500, .is_physical = true};
}

// Ranks of four cores each on these hosts, which have a fast network.
Survey healthy(const std::vector<int>& hosts) {
  Survey survey;
  for (const int host : hosts) {
    const int first = 4 * static_cast<int>(survey.ranks.size());
    survey.ranks.push_back({.host = host,
                            .host_name = "box" + std::to_string(host),
                            .best_isa = Isa::avx512,
                            .threads = 4,
                            .cores = {{first}, {first + 1}, {first + 2}, {first + 3}},
                            .host_cores = 4 * static_cast<int>(std::ranges::count(hosts, host)),
                            .shared_memory_bytes = 1024 * mebibyte,
                            .interfaces = {adapter("eth0", 25'000), adapter("eth1", 1000)},
                            .products_per_s = 200e9,
                            .read_bytes_per_s = 30e9});
  }
  for (const Pairs& pairs : plan_link_rounds(hosts)) {
    for (const RankPair& pair : pairs) {
      LinkSurvey& link = survey.links.emplace_back(pair, LinkSpeed{20e-6, 3e9});
      if (survey.crosses_hosts(link)) link.carriers.fill(adapter("eth0", 25'000));
    }
  }
  return survey;
}

void expect_only(const Survey& survey, const std::string& topic, const std::string& words) {
  EXPECT_THAT(advise(survey), ElementsAre(testing::FieldsAre(topic, HasSubstr(words))));
}

TEST(Doctor, HasNothingToSayOfHealthyHosts) {
  EXPECT_THAT(advise(healthy({0})), IsEmpty());
  EXPECT_THAT(advise(healthy({0, 0, 2, 2, 4})), IsEmpty());
}

TEST(Doctor, CountsThreadsAgainstCoresAndQuota) {
  Survey survey = healthy({0, 1, 1});
  survey.ranks[2].threads = 5;
  expect_only(survey, "oversubscribed_cores", "box1 runs 9 threads on 8 cores");
  survey = healthy({0});
  survey.ranks[0].cpu_quota = 2.5;
  expect_only(survey, "oversubscribed_cores", "on 2.5 cores");
}

TEST(Doctor, SaysOneThingOfManyHosts) {
  Survey survey = healthy({0, 1, 2, 3, 4, 5, 6});
  for (RankSurvey& rank : survey.ranks) {
    rank.host_cores = 16;
  }
  expect_only(survey, "idle_cores", "box0 are bound to 4 of its 16 cores");
  expect_only(survey, "idle_cores", "The same goes for box1, box2, box3, and 3 more.");
}

TEST(Doctor, FindsARankAcrossNodes) {
  Survey survey = healthy({0});
  for (Core& core : survey.ranks[0].cores) {
    core.node = core.id / 2;
  }
  expect_only(survey, "numa_nodes", "--ranks auto");
}

TEST(Doctor, MindsSharedMemoryOnlyWhereRanksMeetInIt) {
  Survey survey = healthy({0, 1, 1});
  survey.ranks[0].shared_memory_bytes = 10 * mebibyte;
  EXPECT_THAT(advise(survey), IsEmpty());
  survey.ranks[1].shared_memory_bytes = 10 * mebibyte;
  expect_only(survey, "small_shared_memory", "box1 has 10 MiB");
}

TEST(Doctor, NamesTheRankThatHoldsTheOthersBack) {
  Survey survey = healthy({0, 1, 2});
  survey.ranks[1].best_isa = Isa::avx2;
  expect_only(survey, "unlike_isas", "box1 has only avx2");
  survey = healthy({0, 1, 2});
  survey.ranks[2].products_per_s /= 2;
  expect_only(survey, "unlike_speeds", "Rank 2 has 50%");
  expect_only(survey, "unlike_speeds", "--split 1,1,0.5");
}

TEST(Doctor, FindsRanksDealtInTurns) {
  expect_only(healthy({0, 1, 0, 1}), "ranks_in_turns", "consecutive");
}

TEST(Doctor, FindsAHostThatMpiCountsTwice) {
  Survey survey = healthy({0, 1, 2});
  survey.ranks[2].host_name = "box0";
  expect_only(survey, "repeated_host", "ranks 0 and 2");
}

TEST(Doctor, AdvisesStagesForOneSlowLink) {
  for (const LinkSpeed slow : {LinkSpeed{1e-3, 3e9}, LinkSpeed{20e-6, 1e8}}) {
    Survey survey = healthy({0, 1, 2});
    survey.links[1].speed = slow;
    expect_only(survey, "slow_links", "--stages 3");
  }
}

TEST(Doctor, AdvisesAFasterAdapterOnlyIfEveryHostHasOne) {
  Survey survey = healthy({0, 1});
  survey.ranks[0].interfaces.push_back(adapter("ib0", 100'000));
  survey.ranks[1].interfaces.push_back({.name = "docker0", .megabits_per_s = 100'000});
  EXPECT_THAT(advise(survey), IsEmpty());
  survey.ranks[1].interfaces.push_back(adapter("ib0", 100'000));
  expect_only(survey, "faster_interface", "ib0 has 100 Gbit/s");
}

TEST(Doctor, ComparesTheEndsOfALink) {
  Survey survey = healthy({0, 1});
  survey.links[0].carriers[1]->mtu = 9000;
  expect_only(survey, "unlike_mtus", "box1 of 9000");
  survey.links[0].carriers[1] = adapter("eth0", 100);
  expect_only(survey, "slow_port", "eth0 on box1 runs at 100 Mbit/s");
}

TEST(Doctor, TimesLinksWithinHostsAndAroundThem) {
  EXPECT_THAT(plan_link_rounds({0}), IsEmpty());
  EXPECT_THAT(plan_link_rounds({0, 1}), ElementsAre(Pairs{{0, 1}}));
  EXPECT_THAT(plan_link_rounds({0, 0, 0, 3, 4, 4}),
              ElementsAre(Pairs{{0, 1}, {4, 5}}, Pairs{{0, 3}}, Pairs{{3, 4}}, Pairs{{0, 4}}));
}

TEST(Doctor, TimesARingOfAnySizeInThreeRounds) {
  for (int count = 3; count < 40; ++count) {
    std::vector<int> hosts(count);
    std::iota(hosts.begin(), hosts.end(), 0);
    const std::vector<Pairs> rounds = plan_link_rounds(hosts);
    EXPECT_EQ(rounds.size(), 3);
    std::vector<int> links_of(count);
    for (const Pairs& pairs : rounds) {
      std::set<int> busy;
      for (const RankPair& pair : pairs) {
        for (const int rank : pair) {
          EXPECT_TRUE(busy.insert(rank).second);
          ++links_of[rank];
        }
      }
    }
    EXPECT_THAT(links_of, testing::Each(2));
  }
}

TEST(NetworkInterfaces, TheCarrierIsTheOneWhoseCounterMoved) {
  const TempDir root;
  const auto write = [&](const std::string& name, int64_t value) {
    const std::filesystem::path file = root.path() / "sys/class/net" / name;
    std::filesystem::create_directories(file.parent_path());
    std::ofstream(file) << value << '\n';
  };
  write("eth0/statistics/rx_bytes", 9'000'000'000);
  write("eth0/speed", -1);
  write("eth1/speed", 2500);
  write("eth1/mtu", 9000);
  write("eth1/device/vendor", 0);
  const std::set<std::string> names{"eth0", "eth1"};
  const std::vector<NetworkInterface> before = read_interfaces(names, root.path());
  EXPECT_THAT(before[0], testing::FieldsAre("eth0", 0, 0, false, 9'000'000'000));

  write("eth0/statistics/rx_bytes", 9'000'001'000);
  EXPECT_FALSE(find_carrier(before, read_interfaces(names, root.path()), 1'000'000));
  write("eth1/statistics/rx_bytes", 1'050'000);
  EXPECT_THAT(find_carrier(before, read_interfaces(names, root.path()), 1'000'000),
              testing::Optional(testing::FieldsAre("eth1", 2500, 9000, true, 1'050'000)));
}

}  // namespace
}  // namespace shardlm
