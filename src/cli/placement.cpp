#include "cli/placement.h"

#include <algorithm>

namespace shardlm {
namespace {

bool overlap(const std::vector<Core>& left, const std::vector<Core>& right) {
  return std::ranges::find_first_of(left, right, {}, &Core::id, &Core::id) != left.end();
}

}  // namespace

Placement place_rank(std::span<const std::vector<Core>> allowed, int local_rank,
                     std::optional<double> cpu_quota, std::optional<int> threads) {
  const std::vector<Core>& own = allowed[local_rank];
  const auto host_ranks = static_cast<int>(allowed.size());
  const auto own_cores = static_cast<int>(own.size());

  // The ranks that compete for our cores, ourselves included.
  int sharers = 0;
  int sharers_before = 0;
  bool all_alike = true;
  for (int rank = 0; rank < host_ranks; ++rank) {
    if (!overlap(allowed[rank], own)) continue;
    ++sharers;
    if (rank < local_rank) ++sharers_before;
    all_alike = all_alike && std::ranges::equal(allowed[rank], own, {}, &Core::id, &Core::id);
  }

  const int share = own_cores / std::max(sharers, 1);
  const int usable = cpu_quota ? std::min(share, static_cast<int>(*cpu_quota / host_ranks)) : share;
  Placement placement{.threads = threads.value_or(std::max(usable, 1))};
  if (!all_alike || placement.threads > usable) return placement;
  placement.wait_style = WaitStyle::spin;

  // Where a second job like this one would fit, both would pick the same cores. The kernel knows
  // which are idle.
  if (2 * placement.threads * sharers <= own_cores) return placement;
  for (int thread = 0; thread < placement.threads; ++thread) {
    placement.cores.push_back(own[(sharers_before * share) + thread].cpu);
  }
  return placement;
}

}  // namespace shardlm
