#include "cli/host_cpus.h"

#include <hwloc.h>

#include <algorithm>
#include <fstream>
#include <memory>
#include <stdexcept>
#include <string>

#include "cli/flags.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

using Topology = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;
using CpuSet = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

void check(int status) {
  if (status != 0) throw std::runtime_error("hwloc cannot read this host's processors");
}

Topology load_topology() {
  hwloc_topology_t handle = nullptr;
  check(hwloc_topology_init(&handle));
  Topology topology(handle, hwloc_topology_destroy);
  // Finding out about more than cores costs tens of milliseconds on a large host.
  hwloc_topology_set_cache_types_filter(handle, HWLOC_TYPE_FILTER_KEEP_NONE);
  hwloc_topology_set_flags(handle, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
  check(hwloc_topology_load(handle));
  return topology;
}

std::optional<double> quota_of(const fs::path& group) {
  // No limit is written as "max" in version 2, and as -1 in version 1.
  double quota_us = 0;
  double period_us = 0;
  if (std::ifstream version_2{group / "cpu.max"}) {
    version_2 >> quota_us >> period_us;
  } else {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota_us;
    std::ifstream(group / "cpu.cfs_period_us") >> period_us;
  }
  if (quota_us <= 0 || period_us <= 0) return std::nullopt;
  return quota_us / period_us;
}

}  // namespace

std::vector<Core> allowed_cores() {
  const Topology topology = load_topology();
  const CpuSet allowed(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  check(hwloc_get_cpubind(topology.get(), allowed.get(), HWLOC_CPUBIND_THREAD));

  std::vector<Core> cores;
  hwloc_obj_t cpu = nullptr;
  while ((cpu = hwloc_get_next_obj_by_type(topology.get(), HWLOC_OBJ_PU, cpu)) != nullptr) {
    if (hwloc_bitmap_isset(allowed.get(), cpu->os_index) == 0) continue;
    const hwloc_obj* core = hwloc_get_ancestor_obj_by_type(topology.get(), HWLOC_OBJ_CORE, cpu);
    const int id = hwloc_bitmap_first((core != nullptr ? core : cpu)->complete_cpuset);
    if (cores.empty() || cores.back().id != id) {
      cores.push_back({.id = id, .cpu = static_cast<int>(cpu->os_index)});
    }
  }
  return cores;
}

std::optional<double> cpu_quota(const fs::path& root) {
  std::optional<double> tightest;
  std::ifstream memberships(root / "proc/self/cgroup");
  // Each line is NUMBER:CONTROLLERS:PATH. Version 2 names no controllers.
  std::string number;
  std::string controllers;
  std::string path;
  while (std::getline(memberships, number, ':') && std::getline(memberships, controllers, ':') &&
         std::getline(memberships, path)) {
    const bool limits_cpu = std::ranges::count(split_at_commas(controllers), "cpu") != 0;
    if (!controllers.empty() && !limits_cpu) continue;
    const fs::path mount = root / "sys/fs/cgroup" / controllers;
    for (fs::path group = fs::path(path).relative_path();; group = group.parent_path()) {
      const std::optional<double> quota = quota_of(mount / group);
      if (quota && (!tightest || *quota < *tightest)) tightest = quota;
      if (group.empty()) break;
    }
  }
  return tightest;
}

}  // namespace shardlm
