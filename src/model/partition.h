// One rank's place in a tensor-parallel job, and how rows and heads are dealt to the ranks.
#pragma once

#include <vector>

#include "base/split.h"
#include "device/storage.h"

namespace shardlm {

struct Partition {
  int rank = 0;
  // Each rank's part of the work, in proportion.
  std::vector<double> shares{1.0};

  Split of_rows(int64_t rows) const { return Split::weighted(rows, shares, strip_rows); }
  Split of_heads(int64_t heads) const { return Split::weighted(heads, shares); }
};

}  // namespace shardlm
