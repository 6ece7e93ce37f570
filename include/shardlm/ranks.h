// Where a job's ranks compute, and how they share the work.
#pragma once

#include <chrono>
#include <functional>
#include <string_view>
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
  // A host's CPU ranks divide its allowed cores and NUMA nodes as the program's do, and `threads`
  // is not used. The calling thread is bound during a collective call, its callbacks included, and
  // is as it was afterwards.
  bool place = false;
  // Gets each note or warning that the program would print on this rank. It must not throw.
  std::function<void(std::string_view line)> on_notice{};
};

}  // namespace shardlm::v1
