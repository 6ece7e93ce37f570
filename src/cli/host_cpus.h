// What this process may use of its host's processors and NUMA nodes.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "cli/placement.h"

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

// The tightest CPU quota of the cgroups around this process, in cores. `root` holds proc/ and sys/.
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

}  // namespace shardlm
