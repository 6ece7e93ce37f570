// Decides how many threads a rank runs, on which cores, and how they wait.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/beacon.h"

namespace shardlm {

struct Core {
  // The same for all hardware threads of one physical core.
  int id = 0;
  // The operating system's number for the first of them that the rank may use.
  int cpu = 0;
};

struct Placement {
  int threads = 1;
  // For each thread, the operating system's number of its core. Empty: unbound.
  std::vector<int> cores;
  WaitStyle wait_style = WaitStyle::yield;
};

// `allowed` has the cores that each rank of one host may use. `cpu_quota` is how many cores' worth
// of time they get together, and `threads` is the user's choice.
Placement place_rank(std::span<const std::vector<Core>> allowed, int local_rank,
                     std::optional<double> cpu_quota, std::optional<int> threads);

}  // namespace shardlm
