#include "model/layers/indexer.h"

#include <fmt/format.h>

namespace shardlm {

std::string IndexerSpec::describe() const {
  return fmt::format("indexer {} {}", group_tokens, chosen_groups);
}

Indexer IndexerSpec::arrange(const Arranger& arranger) const {
  return {.head_dim = head_dim,
          .group_tokens = group_tokens,
          .chosen_groups = chosen_groups,
          .rope = rope,
          .projection = arranger.whole(projection),
          .query_norm = arranger.norm(query_norm),
          .key_norm = arranger.norm(key_norm)};
}

}  // namespace shardlm
