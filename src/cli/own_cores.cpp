#include "cli/own_cores.h"

#include <sched.h>

#include <algorithm>

#include "base/descriptor.h"

namespace shardlm {

void OwnCores::use(std::span<const int> cores) {
  if (cores.empty()) return;
  std::vector<cpu_set_t> sets((std::ranges::max(cores) / CPU_SETSIZE) + 1);
  const size_t bytes = sets.size() * sizeof(cpu_set_t);
  for (const int core : cores) {
    CPU_SET_S(core, bytes, sets.data());
  }
  check_system(sched_setaffinity(0, bytes, sets.data()), "bind a thread to its cores");
}

}  // namespace shardlm
