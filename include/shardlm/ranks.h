// Where a job's ranks compute, and how they share the work.
#pragma once

#include <chrono>
#include <vector>

namespace shardlm::v1 {

enum class DeviceKind { cpu, cuda };

struct RankSettings {
  // Each rank's part of the work, in any unit. Empty: equal parts.
  std::vector<double> shares{};
  // This rank's own; they may differ from rank to rank.
  int threads = 1;
  // With cuda, a host's ranks take its GPUs in order.
  DeviceKind device = DeviceKind::cpu;
  // A longer wait for another rank throws Error.
  std::chrono::seconds timeout{600};
};

}  // namespace shardlm::v1
