// Decides how many threads a rank runs, on which cores and NUMA nodes, and how they wait.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/waitable_counter.h"

namespace shardlm {

constexpr int no_node = -1;

struct Core {
  // The same for all hardware threads of one physical core.
  int id = 0;
  // The operating system's number for the first of them that the rank may use.
  int cpu = 0;
  // Its number for the nearest NUMA node whose memory the rank may use. Either all of a rank's
  // cores have one, or none has.
  int node = no_node;
};

struct Placement {
  int threads = 1;
  // For each thread, the operating system's number of its core. Empty: unbound.
  std::vector<int> cores;
  // For the rank's threads and memory; more than one only if its cores lie on several. Empty: any.
  std::vector<int> nodes;
  WaitStyle wait_style = WaitStyle::yield;
};

// Each once, in the cores' order.
std::vector<int> nodes_of(std::span<const Core> cores);

// For --ranks auto: one for each node, as far as the quota pays for a core each.
int count_node_ranks(std::span<const Core> cores, std::optional<double> cpu_quota);

// `allowed` has the cores that each rank of one host may use. `cpu_quota` is how many cores' worth
// of time they get together, and `threads` is the user's choice.
Placement place_rank(std::span<const std::vector<Core>> allowed, int local_rank,
                     std::optional<double> cpu_quota, std::optional<int> threads);

}  // namespace shardlm
