// What sampling needs of a row of logits.
#pragma once

#include "device/tensor.h"

namespace shardlm {

constexpr int64_t max_candidates = 64;

// For each row of logits: the largest few, in falling order with ties to the lowest id, and
// log(sum(exp(logits))), which is not finite if any logit is NaN or +infinity.
struct TopCandidates {
  static constexpr const char* name = "top candidates";
  Tensor logits;    // [rows, vocabulary]
  Tensor ids;       // i32 [rows, count], with 1 <= count <= min(max_candidates, vocabulary)
  Tensor values;    // [rows, count]
  Tensor log_sums;  // [rows, 1]
  // Only on the host, and optional: [rows, 2 * blocks], a BlockSum of device/logit_blocks.h each.
  Tensor block_sums;
};

}  // namespace shardlm
