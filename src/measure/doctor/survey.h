// What `doctor` finds out about a job's ranks, their hosts and the links between them.
#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "comm/link_speed.h"
#include "runtime/rank.h"

namespace shardlm {

struct NetworkInterface {
  std::string name;
  // As negotiated. 0 if the driver does not say.
  int64_t megabits_per_s = 0;
  int64_t mtu = 0;
  // An adapter or a bond of them. Bridges and tunnels claim speeds that mean nothing.
  bool is_physical = false;
  int64_t received_bytes = 0;
};

// `root` holds sys/. What cannot be read there is 0.
std::vector<NetworkInterface> read_interfaces(const std::set<std::string>& names,
                                              const std::filesystem::path& root = "/");

// The one whose counter moved the most, if it accounts for a good part of `bytes`.
std::optional<NetworkInterface> find_carrier(const std::vector<NetworkInterface>& before,
                                             const std::vector<NetworkInterface>& after,
                                             int64_t bytes);

struct RankSurvey {
  // The lowest rank on the same host.
  int host = 0;
  std::string host_name;
  // The instruction set in use, or the GPU.
  std::string processor;
  Isa best_isa = Isa::portable;
  int threads = 1;
  // Those that it may use.
  std::vector<Core> cores;
  // With those that its launcher keeps it from.
  int host_cores = 0;
  std::optional<double> cpu_quota;
  int64_t memory_bytes = 0;
  std::optional<int64_t> shared_memory_bytes;
  std::vector<NetworkInterface> interfaces;
  // In timed_format.
  double products_per_s = 0;
  double read_bytes_per_s = 0;
};

using RankPair = std::array<int, 2>;

struct LinkSurvey {
  RankPair ranks{};
  LinkSpeed speed;
  // At each end. None within a host, or if the traffic passed by the kernel's counters.
  std::array<std::optional<NetworkInterface>, 2> carriers;
};

struct Survey {
  bool is_on_cpus = true;
  std::vector<RankSurvey> ranks;
  std::vector<LinkSurvey> links;

  // Each host's first rank.
  std::vector<int> hosts() const;
  bool crosses_hosts(const LinkSurvey& link) const;
  // The longest latency and the least bandwidth between hosts, if there are several.
  std::optional<LinkSpeed> slowest_link() const;
  // What --split auto would start from.
  std::vector<double> shares() const;
};

// Which links to time, in at most four rounds of pairs that run at once: the first two ranks of
// each host, and a ring of the hosts. `hosts` has the lowest rank on each rank's host.
std::vector<std::vector<RankPair>> plan_link_rounds(const std::vector<int>& hosts);

// Collective.
Survey survey_job(const Rank& rank);

}  // namespace shardlm
