#include "model/partition.h"

#include <numeric>

#include "base/error.h"

namespace shardlm {

Split Partition::of_vocabulary(int64_t ids) const {
  if (ids / logit_block < std::ssize(shares)) return of_rows(ids);
  return Split::weighted(ids, shares, logit_block);
}

Split Partition::of_layers(int64_t layers, std::optional<int64_t> first_together) const {
  Split free = Split::weighted(layers, stage_shares);
  const int64_t limit = first_together.value_or(layers);
  if (free.share(free.parts() - 1).begin <= limit) return free;
  const Split earlier = Split::weighted(limit, std::span(stage_shares).first(free.parts() - 1));
  std::vector<int64_t> sizes(free.parts(), layers - limit);
  for (int part = 0; part < earlier.parts(); ++part) {
    sizes[part] = earlier.share(part).size();
  }
  return Split::of_sizes(sizes);
}

Split ranks_by_stage(int ranks, int stages) {
  invariant(stages >= 1 && stages <= ranks, "every stage has a rank");
  return Split::even(ranks, stages);
}

Partition partition_of(int rank, std::span<const double> shares, int stages) {
  const Split members = ranks_by_stage(static_cast<int>(shares.size()), stages);
  Partition partition{.stage_shares = std::vector<double>(stages)};
  for (int stage = 0; stage < stages; ++stage) {
    const Range ranks = members.share(stage);
    const std::span<const double> own = shares.subspan(ranks.begin, ranks.size());
    partition.stage_shares[stage] = std::accumulate(own.begin(), own.end(), 0.0);
    if (rank < ranks.begin || rank >= ranks.end) continue;
    partition.rank = rank - static_cast<int>(ranks.begin);
    partition.shares.assign(own.begin(), own.end());
    partition.stage = stage;
  }
  return partition;
}

}  // namespace shardlm
