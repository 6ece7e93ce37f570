// The indexer of sparse attention, which chooses the groups of positions that each token sees.
#pragma once

#include "device/ops/attention.h"

namespace shardlm {

struct IndexShape {
  // At most max_head_dim, or 0 for a layer that has no indexer.
  int64_t head_dim = 0;
  // As in Sparsity.
  int64_t group_tokens = 1;
  DType dtype = DType::f32;  // or bf16

  constexpr int64_t padded_head_dim() const { return round_up(head_dim, 32); }
  constexpr int64_t page_groups() const { return page_tokens / group_tokens; }
  // A page has a key for each group, in whole strips. It also keeps the raw keys of all but each
  // group's last position, since a step may end in a group, and taking a draft back may reopen one.
  constexpr int64_t group_rows() const { return round_up(page_groups(), strip_rows); }
  constexpr int64_t page_bytes() const {
    return (group_rows() + page_tokens - page_groups()) * padded_head_dim() * size_of(dtype);
  }
};

// One for each of a layer's KV pages, under the same number. They may start out as anything.
struct IndexPages {
  IndexShape shape;
  std::byte* data = nullptr;
};

// Stores the tokens' raw keys. A complete group's key is the mean of those, normalized, and rotated
// as at the group's first position. A token scores such a group by the sum over its query heads,
// each normalized and rotated, of max(0, query . key), and chooses the highest. Ties go to the
// earliest. With bf16 pages, queries may be rounded to bf16. Only CPUs have it.
struct ChooseGroups {
  static constexpr const char* name = "choose groups";
  Tensor heads;     // narrow [tokens, (query heads + 1) * head_dim]: the queries, then the raw key
  Norm query_norm;  // rms over head_dim, with a narrow weight, and any offset
  Norm key_norm;
  // As in RopeAngles, whose output turns a head as in Attention.
  Tensor frequencies;
  float rope_scale = 1;
  Batch batch;  // its slots are not read
  IndexPages cache;
  Tensor output;  // Sparsity::groups

  int64_t query_heads() const { return (heads.columns / cache.shape.head_dim) - 1; }
  Sparsity choice() const { return {cache.shape.group_tokens, output}; }
};

}  // namespace shardlm
