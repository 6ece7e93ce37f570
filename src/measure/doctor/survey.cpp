#include "measure/doctor/survey.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>

#include <algorithm>
#include <fstream>
#include <memory>

#include "base/host_name.h"
#include "comm/exchange.h"
#include "infer/speed/device_speed.h"
#include "runtime/auto_split.h"
#include "runtime/host_cpus.h"

namespace shardlm {
namespace {

// For a host's ranks together: far more than the caches of most processors.
constexpr int64_t read_bytes = 512 * mebibyte;

int64_t read_count(const std::filesystem::path& file) {
  int64_t count = 0;
  std::ifstream(file) >> count;
  return std::max<int64_t>(count, 0);
}

bool is_usable(const sockaddr* address) {
  if (address == nullptr) return false;
  if (address->sa_family != AF_INET6) return address->sa_family == AF_INET;
  // Every interface that is up has one of those.
  return !IN6_IS_ADDR_LINKLOCAL(&reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr);
}

// Of the interfaces that are up and have an address. That leaves out the parts of bonds and
// bridges.
std::set<std::string> addressed_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  std::set<std::string> names;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if ((entry->ifa_flags & IFF_RUNNING) == 0 || !is_usable(entry->ifa_addr)) continue;
    // "eth0:1" is a second address of eth0.
    const std::string label = entry->ifa_name;
    names.insert(label.substr(0, label.find(':')));
  }
  return names;
}

std::optional<int64_t> free_shared_memory() {
  std::error_code absent;
  const std::filesystem::space_info space = std::filesystem::space("/dev/shm", absent);
  // A tmpfs with no limit has a size of 0.
  if (absent || space.capacity == 0) return std::nullopt;
  return static_cast<int64_t>(space.available);
}

RankSurvey survey_rank(const Rank& rank) {
  Communicator& communicator = rank.communicator;
  const HostCpus cpus;
  RankSurvey own{.host = communicator.host_of(communicator.rank()),
                 .host_name = own_host_name(),
                 .processor = rank.device.description(),
                 .best_isa = supported_isas().back(),
                 .threads = rank.placement.threads,
                 .cores = cpus.allowed_cores(),
                 .host_cores = cpus.count_cores(),
                 .cpu_quota = cpu_quota(),
                 .memory_bytes = rank.device.memory_budget().available_bytes,
                 .shared_memory_bytes = free_shared_memory(),
                 .interfaces = read_interfaces(addressed_interfaces())};
  if (const auto limit = address_space_budget(); limit && rank.device.is_host()) {
    own.memory_bytes = std::min(own.memory_bytes, limit->available_bytes);
  }
  // The trials take memory, which the others must not find missing.
  communicator.barrier();
  SpeedTrial trial(communicator, rank.device, own.threads, timed_format);
  own.products_per_s = trial.products_per_s();
  const int64_t neighbours =
      rank.device.is_host() ? std::ssize(ranks_on_own_host(communicator)) : 1;
  own.read_bytes_per_s = trial.read_bytes_per_s(read_bytes / neighbours);
  return own;
}

std::vector<std::vector<NetworkInterface>> all_gather_interfaces(
    Communicator& communicator, const std::vector<NetworkInterface>& own) {
  struct Packed {
    // Linux allows 15 characters.
    std::array<char, 16> name{};
    int64_t megabits_per_s = 0;
    int64_t mtu = 0;
    bool is_physical = false;
  };
  std::vector<Packed> packed;
  for (const NetworkInterface& one : own) {
    Packed& next = packed.emplace_back(Packed{{}, one.megabits_per_s, one.mtu, one.is_physical});
    one.name.copy(next.name.data(), next.name.size() - 1);
  }
  std::vector<std::vector<NetworkInterface>> everyones;
  for (const std::vector<Packed>& theirs : all_gather_sequences(communicator, packed)) {
    auto& unpacked = everyones.emplace_back();
    for (const Packed& one : theirs) {
      unpacked.push_back({one.name.data(), one.megabits_per_s, one.mtu, one.is_physical});
    }
  }
  return everyones;
}

std::vector<RankSurvey> all_gather_ranks(Communicator& communicator, const RankSurvey& own) {
  std::vector<RankSurvey> ranks(communicator.size());
  const auto gather = [&](auto field, auto all_gather) {
    auto values = all_gather(communicator, own.*field);
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      ranks[rank].*field = std::move(values[rank]);
    }
  };
  gather(&RankSurvey::host, all_gather_values<int>);
  gather(&RankSurvey::host_name, all_gather_sequences<std::string>);
  gather(&RankSurvey::processor, all_gather_sequences<std::string>);
  gather(&RankSurvey::best_isa, all_gather_values<Isa>);
  gather(&RankSurvey::threads, all_gather_values<int>);
  gather(&RankSurvey::cores, all_gather_sequences<std::vector<Core>>);
  gather(&RankSurvey::host_cores, all_gather_values<int>);
  gather(&RankSurvey::cpu_quota, all_gather_values<std::optional<double>>);
  gather(&RankSurvey::memory_bytes, all_gather_values<int64_t>);
  gather(&RankSurvey::shared_memory_bytes, all_gather_values<std::optional<int64_t>>);
  gather(&RankSurvey::interfaces, all_gather_interfaces);
  gather(&RankSurvey::products_per_s, all_gather_values<double>);
  gather(&RankSurvey::read_bytes_per_s, all_gather_values<double>);
  return ranks;
}

void survey_links(Communicator& communicator, const std::vector<RankPair>& pairs, Survey& survey) {
  const int rank = communicator.rank();
  const auto own = std::ranges::find_if(
      pairs, [rank](const RankPair& pair) { return pair[0] == rank || pair[1] == rank; });
  const std::unique_ptr<Communicator> ends =
      communicator.subgroup(own == pairs.end() ? rank : own->front());
  LinkSpeed speed;
  std::vector<NetworkInterface> carriers;
  if (own != pairs.end()) {
    const std::set<std::string> names = addressed_interfaces();
    const std::vector<NetworkInterface> before = read_interfaces(names);
    speed = time_link(*ends);
    const auto carrier =
        find_carrier(before, read_interfaces(names), ends->traffic().received_bytes);
    if (carrier && ends->host_of(1) != 0) carriers.push_back(*carrier);
  }

  const std::vector<LinkSpeed> speeds = all_gather_values(communicator, speed);
  const auto everyones = all_gather_interfaces(communicator, carriers);
  for (const RankPair& pair : pairs) {
    LinkSurvey& link = survey.links.emplace_back(pair, speeds[pair[0]]);
    for (const int end : {0, 1}) {
      if (!everyones[pair[end]].empty()) link.carriers[end] = everyones[pair[end]].front();
    }
  }
}

}  // namespace

std::vector<NetworkInterface> read_interfaces(const std::set<std::string>& names,
                                              const std::filesystem::path& root) {
  std::vector<NetworkInterface> interfaces;
  for (const std::string& name : names) {
    const std::filesystem::path folder = root / "sys/class/net" / name;
    std::error_code unreadable;
    interfaces.push_back({.name = name,
                          .megabits_per_s = read_count(folder / "speed"),
                          .mtu = read_count(folder / "mtu"),
                          .is_physical = std::filesystem::exists(folder / "device", unreadable) ||
                                         std::filesystem::exists(folder / "bonding", unreadable),
                          .received_bytes = read_count(folder / "statistics/rx_bytes")});
  }
  return interfaces;
}

std::optional<NetworkInterface> find_carrier(const std::vector<NetworkInterface>& before,
                                             const std::vector<NetworkInterface>& after,
                                             int64_t bytes) {
  std::optional<NetworkInterface> carrier;
  // MPI may spread a message over several.
  int64_t most_bytes = bytes / 4;
  for (const NetworkInterface& now : after) {
    const auto then = std::ranges::find(before, now.name, &NetworkInterface::name);
    if (then == before.end() || now.received_bytes - then->received_bytes <= most_bytes) continue;
    most_bytes = now.received_bytes - then->received_bytes;
    carrier = now;
  }
  return carrier;
}

std::vector<int> Survey::hosts() const {
  std::vector<int> firsts;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    if (ranks[rank].host == rank) firsts.push_back(rank);
  }
  return firsts;
}

bool Survey::crosses_hosts(const LinkSurvey& link) const {
  return ranks[link.ranks[0]].host != ranks[link.ranks[1]].host;
}

std::optional<LinkSpeed> Survey::slowest_link() const {
  std::optional<LinkSpeed> slowest;
  for (const LinkSurvey& link : links) {
    if (!crosses_hosts(link)) continue;
    const LinkSpeed so_far = slowest.value_or(link.speed);
    slowest = {std::max(so_far.latency_s, link.speed.latency_s),
               std::min(so_far.bytes_per_s, link.speed.bytes_per_s)};
  }
  return slowest;
}

std::vector<double> Survey::shares() const {
  std::vector<double> speeds(ranks.size());
  std::ranges::transform(ranks, speeds.begin(), &RankSurvey::products_per_s);
  return shares_by_speed(speeds);
}

std::vector<std::vector<RankPair>> plan_link_rounds(const std::vector<int>& hosts) {
  std::vector<std::vector<RankPair>> rounds(4);
  std::vector<int> firsts;
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    if (hosts[rank] != rank) continue;
    if (!firsts.empty()) rounds[2 - (firsts.size() % 2)].push_back({firsts.back(), rank});
    firsts.push_back(rank);
    const auto second = std::find(hosts.begin() + rank + 1, hosts.end(), rank);
    if (second != hosts.end())
      rounds[0].push_back({rank, static_cast<int>(second - hosts.begin())});
  }
  if (firsts.size() > 2) rounds[3].push_back({firsts.front(), firsts.back()});
  std::erase_if(rounds, [](const auto& pairs) { return pairs.empty(); });
  return rounds;
}

Survey survey_job(const Rank& rank) {
  Survey survey{.is_on_cpus = rank.device.is_host(),
                .ranks = all_gather_ranks(rank.communicator, survey_rank(rank))};
  std::vector<int> hosts(survey.ranks.size());
  std::ranges::transform(survey.ranks, hosts.begin(), &RankSurvey::host);
  for (const std::vector<RankPair>& pairs : plan_link_rounds(hosts)) {
    survey_links(rank.communicator, pairs, survey);
  }
  std::ranges::sort(survey.links, {}, &LinkSurvey::ranks);
  return survey;
}

}  // namespace shardlm
