#include "runtime/placement.h"

#include <algorithm>

namespace shardlm {
namespace {

// Some cores, and the ranks that divide them.
struct Pool {
  std::vector<Core> cores;
  int ranks = 0;

  int share() const { return static_cast<int>(cores.size()) / ranks; }
};

bool overlap(const std::vector<Core>& left, const std::vector<Core>& right) {
  return std::ranges::find_first_of(left, right, {}, &Core::id, &Core::id) != left.end();
}

// Every node gets a rank, and each further rank goes where it will have the most cores. Empty if
// there are fewer ranks than nodes, or if --threads does not fit them that way.
std::vector<Pool> deal_to_nodes(const Pool& whole, std::optional<int> threads) {
  std::vector<Pool> pools;
  for (const int node : nodes_of(whole.cores)) {
    Pool& pool = pools.emplace_back(whole.cores, 1);
    std::erase_if(pool.cores, [node](const Core& core) { return core.node != node; });
  }
  if (pools.empty() || whole.ranks < std::ssize(pools)) return {};
  for (auto dealt = std::ssize(pools); dealt < whole.ranks; ++dealt) {
    ++std::ranges::max_element(pools, {}, [](const Pool& pool) {
        return static_cast<double>(pool.cores.size()) / (pool.ranks + 1);
      })->ranks;
  }
  const auto is_too_small = [&](const Pool& pool) { return threads > pool.share(); };
  // Where the whole is too small as well, nothing is gained by letting ranks cross nodes.
  if (std::ranges::any_of(pools, is_too_small) && !is_too_small(whole)) return {};
  return pools;
}

}  // namespace

std::vector<int> nodes_of(std::span<const Core> cores) {
  std::vector<int> nodes;
  for (const Core& core : cores) {
    if (core.node != no_node && std::ranges::count(nodes, core.node) == 0) {
      nodes.push_back(core.node);
    }
  }
  return nodes;
}

int count_node_ranks(std::span<const Core> cores, std::optional<double> cpu_quota) {
  const auto nodes = static_cast<double>(nodes_of(cores).size());
  return std::max(1, static_cast<int>(std::min(nodes, cpu_quota.value_or(nodes))));
}

Placement place_rank(std::span<const std::vector<Core>> allowed, int local_rank,
                     std::optional<double> cpu_quota, std::optional<int> threads) {
  const auto host_ranks = static_cast<int>(allowed.size());

  // The ranks that compete for our cores, and our place among them.
  Pool pool{allowed[local_rank], 1};
  int place = 0;
  bool all_alike = true;
  for (int rank = 0; rank < host_ranks; ++rank) {
    if (rank == local_rank || !overlap(allowed[rank], pool.cores)) continue;
    ++pool.ranks;
    if (rank < local_rank) ++place;
    all_alike =
        all_alike && std::ranges::equal(allowed[rank], pool.cores, {}, &Core::id, &Core::id);
  }
  for (const Pool& node : all_alike ? deal_to_nodes(pool, threads) : std::vector<Pool>{}) {
    pool = node;
    if (place < node.ranks) break;
    place -= node.ranks;
  }

  const int share = pool.share();
  const int usable = cpu_quota ? std::min(share, static_cast<int>(*cpu_quota / host_ranks)) : share;
  Placement placement{.threads = threads.value_or(std::max(usable, 1))};
  if (const std::vector<int> nodes = nodes_of(pool.cores); nodes.size() == 1) {
    placement.nodes = nodes;
  }
  if (!all_alike || placement.threads > usable) return placement;
  placement.wait_style = WaitStyle::spin;

  // Where a second job like this one would fit, both would pick the same cores. The kernel knows
  // which are idle.
  if (2 * placement.threads * pool.ranks <= std::ssize(pool.cores)) return placement;
  const std::span<const Core> own = std::span(pool.cores).subspan(place * share, placement.threads);
  for (const Core& core : own) {
    placement.cores.push_back(core.cpu);
  }
  placement.nodes = nodes_of(own);
  return placement;
}

}  // namespace shardlm
