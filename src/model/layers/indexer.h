// The indexer of sparse attention (QSA). Each rank that has heads holds all of it, and so makes the
// same choices without a message.
#pragma once

#include <string>

#include "model/layers/layer.h"

namespace shardlm {

struct IndexerSpec {
  // As in Indexer.
  int64_t head_dim = 0;
  int64_t group_tokens = 1;
  int64_t chosen_groups = 0;
  int rope = 0;
  // The query heads' rows, and then the one key's.
  ProjectionSpec projection;
  NormSpec query_norm;
  NormSpec key_norm;

  std::string describe() const;
  Indexer arrange(const Arranger& arranger) const;
};

}  // namespace shardlm
