// One rank's place in a job: how layers are dealt to the stages, and rows and heads to the ranks of
// a stage.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/split.h"
#include "device/logit_blocks.h"
#include "device/storage.h"

namespace shardlm {

struct Partition {
  // Among the ranks of its stage.
  int rank = 0;
  // Each of those ranks' part of the stage's work, in proportion.
  std::vector<double> shares{1.0};
  // The first stage also has the embedding and the head, which are often one matrix.
  int stage = 0;
  std::vector<double> stage_shares{1.0};

  Split of_rows(int64_t rows) const { return Split::weighted(rows, shares, strip_rows); }
  Split of_heads(int64_t heads) const { return Split::weighted(heads, shares); }
  // In whole blocks of logits, if there is one for each rank.
  Split of_vocabulary(int64_t ids) const;
  // Those from `first_together` on are all in the last stage.
  Split of_layers(int64_t layers, std::optional<int64_t> first_together = {}) const;
};

// Which ranks form each stage: consecutive ones, and as many in each as can be.
Split ranks_by_stage(int ranks, int stages);

// The place of `rank` in a job whose ranks have these shares of the work.
Partition partition_of(int rank, std::span<const double> shares, int stages);

}  // namespace shardlm
