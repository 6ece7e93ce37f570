#include "runtime/host_cpus.h"

#include <hwloc.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <memory>
#include <stdexcept>
#include <string>

#include "base/descriptor.h"
#include "base/parsing.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

Bitmap empty_bitmap() {
  return {hwloc_bitmap_alloc(), hwloc_bitmap_free};
}

void check(int status) {
  if (status != 0) throw std::runtime_error("hwloc cannot read this host's processors");
}

const hwloc_obj* core_of(hwloc_topology_t topology, hwloc_obj_t cpu) {
  const hwloc_obj* core = hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_CORE, cpu);
  return core != nullptr ? core : cpu;
}

Bitmap affinity(hwloc_topology_t topology) {
  Bitmap cpus = empty_bitmap();
  check(hwloc_get_cpubind(topology, cpus.get(), HWLOC_CPUBIND_THREAD));
  return cpus;
}

// hwloc leaves out the nodes that the cgroup forbids. Of several that are local to a core, such as
// DRAM and a CXL card, we take the one local to the fewest others, and then the first.
int local_node(hwloc_topology_t topology, unsigned cpu) {
  const hwloc_obj* best = nullptr;
  hwloc_obj_t node = nullptr;
  while ((node = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_NUMANODE, node)) != nullptr) {
    if (node->attr->numanode.local_memory == 0 || hwloc_bitmap_isset(node->cpuset, cpu) == 0) {
      continue;
    }
    if (best == nullptr || hwloc_bitmap_weight(node->cpuset) < hwloc_bitmap_weight(best->cpuset)) {
      best = node;
    }
  }
  return best != nullptr ? static_cast<int>(best->os_index) : no_node;
}

// Cores with no memory of their own take that of the cores before them, or else after them.
void lend_nodes(std::vector<Core>& cores) {
  const std::vector<int> nodes = nodes_of(cores);
  int previous = nodes.empty() ? no_node : nodes.front();
  for (Core& core : cores) {
    if (core.node == no_node) core.node = previous;
    previous = core.node;
  }
}

bool bind_threads(hwloc_topology_t topology, std::span<const Core> cores) {
  const Bitmap cpus = empty_bitmap();
  for (const Core& core : cores) {
    hwloc_obj_t cpu = hwloc_get_pu_obj_by_os_index(topology, core.cpu);
    hwloc_bitmap_or(cpus.get(), cpus.get(), core_of(topology, cpu)->cpuset);
  }
  hwloc_bitmap_and(cpus.get(), cpus.get(), affinity(topology).get());
  return hwloc_set_cpubind(topology, cpus.get(), HWLOC_CPUBIND_THREAD) == 0;
}

bool bind_memory(hwloc_topology_t topology, std::span<const int> nodes) {
  constexpr int flags = HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET;
  const Bitmap chosen = empty_bitmap();
  hwloc_membind_policy_t policy = HWLOC_MEMBIND_DEFAULT;
  if (hwloc_get_membind(topology, chosen.get(), &policy, flags) != 0) return false;
  if (policy != HWLOC_MEMBIND_DEFAULT && policy != HWLOC_MEMBIND_FIRSTTOUCH) return true;

  hwloc_bitmap_zero(chosen.get());
  for (const int node : nodes) {
    hwloc_bitmap_set(chosen.get(), node);
  }
  // Without HWLOC_MEMBIND_STRICT a binding is a preference, so a full node spills into the others.
  // A rank's threads share all of its weights, so on several nodes the best is an even spread.
  policy = nodes.size() == 1 ? HWLOC_MEMBIND_BIND : HWLOC_MEMBIND_INTERLEAVE;
  return hwloc_set_membind(topology, chosen.get(), policy, flags) == 0;
}

void use_cores(std::span<const int> cores) {
  if (cores.empty()) return;
  std::vector<cpu_set_t> sets((std::ranges::max(cores) / CPU_SETSIZE) + 1);
  const size_t bytes = sets.size() * sizeof(cpu_set_t);
  for (const int core : cores) {
    CPU_SET_S(core, bytes, sets.data());
  }
  check_system(sched_setaffinity(0, bytes, sets.data()), "bind a thread to its cores");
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

HostCpus::HostCpus() : topology_(nullptr, hwloc_topology_destroy) {
  hwloc_topology_t topology = nullptr;
  check(hwloc_topology_init(&topology));
  topology_.reset(topology);
  // Finding out about more than cores costs tens of milliseconds on a large host.
  hwloc_topology_set_cache_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_NONE);
  hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
  check(hwloc_topology_load(topology));
}

std::vector<Core> HostCpus::allowed_cores() const {
  hwloc_topology_t topology = topology_.get();
  const Bitmap allowed = affinity(topology);
  std::vector<Core> cores;
  hwloc_obj_t cpu = nullptr;
  while ((cpu = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_PU, cpu)) != nullptr) {
    if (hwloc_bitmap_isset(allowed.get(), cpu->os_index) == 0) continue;
    const int id = hwloc_bitmap_first(core_of(topology, cpu)->complete_cpuset);
    if (!cores.empty() && cores.back().id == id) continue;
    cores.push_back({.id = id,
                     .cpu = static_cast<int>(cpu->os_index),
                     .node = local_node(topology, cpu->os_index)});
  }
  lend_nodes(cores);
  return cores;
}

int HostCpus::count_cores() const {
  const int depth = hwloc_get_type_or_below_depth(topology_.get(), HWLOC_OBJ_CORE);
  return static_cast<int>(hwloc_get_nbobjs_by_depth(topology_.get(), depth));
}

bool HostCpus::bind_to_nodes(std::span<const int> nodes) const {
  hwloc_topology_t topology = topology_.get();
  if (nodes.empty() || hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_NUMANODE) == 1) return true;
  std::vector<Core> cores = allowed_cores();
  std::erase_if(cores, [&](const Core& core) { return std::ranges::count(nodes, core.node) == 0; });
  const bool has_bound_threads = bind_threads(topology, cores);
  return bind_memory(topology, nodes) && has_bound_threads;
}

// hwloc's policies are coarser than the kernel's, so it could not give one back as it was. The
// kernel takes a mask's length as one more than its bits.
ThreadBinding::ThreadBinding() {
  check_system(sched_getaffinity(0, sizeof(cpus_), cpus_.data()), "read a thread's cores");
  syscall(SYS_get_mempolicy, &memory_policy_, nodes_.data(), (8 * sizeof(nodes_)) + 1, nullptr, 0L);
}

void ThreadBinding::apply() const {
  sched_setaffinity(0, sizeof(cpus_), cpus_.data());
  syscall(SYS_set_mempolicy, memory_policy_, nodes_.data(), (8 * sizeof(nodes_)) + 1);
}

void use_all_cores(const Placement& placement) {
  use_cores(placement.cores);
}

void use_first_core(const Placement& placement) {
  use_cores(std::span(placement.cores).first(placement.cores.empty() ? 0 : 1));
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
