// What `doctor` finds out about a job's ranks, their hosts and the links between them.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "cli/command.h"
#include "cli/network_interfaces.h"
#include "comm/link_speed.h"

namespace shardlm {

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
