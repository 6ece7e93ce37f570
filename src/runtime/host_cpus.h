// What this process may use of its host's processors and NUMA nodes, and binding a thread to them.
#pragma once

#include <sched.h>

#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/placement.h"

struct hwloc_topology;

namespace shardlm {

class HostCpus {
 public:
  HostCpus();

  // The physical cores within the affinity mask, which a launcher or a cpuset may have narrowed.
  // Neighbours in the list are neighbours on the chip.
  std::vector<Core> allowed_cores() const;

  // With those outside the affinity mask, but not those outside a cpuset.
  int count_cores() const;

  // Keeps this thread, and those that it starts, on the allowed cores of those nodes. Its new pages
  // come from one node until that is full, or from several in turn; but a memory policy from a
  // launcher or numactl stays. Returns false if the system refuses, as containers often do.
  bool bind_to_nodes(std::span<const int> nodes) const;

 private:
  std::unique_ptr<hwloc_topology, void (*)(hwloc_topology*)> topology_;
};

// The cores and the memory policy that the calling thread has now.
class ThreadBinding {
 public:
  ThreadBinding();

  // Gives them to the calling thread, as far as the system still allows them.
  void apply() const;

 private:
  // The most that Linux can be built for: 8,192 CPUs and 1,024 nodes.
  std::array<cpu_set_t, 8> cpus_{};
  std::array<uint64_t, 16> nodes_{};
  int memory_policy_ = 0;
};

// These move a bound rank's first thread between all the rank's cores and its own. A thread that it
// starts keeps the cores of that moment, and should not compete with it for one.
void use_all_cores(const Placement& placement);
void use_first_core(const Placement& placement);

// The tightest CPU quota of the cgroups around this process, in cores. `root` holds proc/ and sys/.
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

}  // namespace shardlm
