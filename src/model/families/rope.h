// Reads a config's rotary position embedding: plain, or with linear, Llama 3, LongRoPE or YaRN
// scaling.
#pragma once

#include <cstdint>
#include <vector>

#include "formats/json/json_object.h"
#include "model/spec.h"

namespace shardlm {

struct ScaledRope {
  RopeSpec rope;
  // `max_positions`, or more where YaRN stretches the original context past it.
  int64_t context = 0;
};

// Takes both `rope_parameters` and the older `rope_theta` with `rope_scaling`.
ScaledRope read_rope(const JsonObject& config, int64_t head_dim, int64_t max_positions);

// Likewise, for a family that turns only the first part of each head: `partial_rotary_factor` of
// it, or `default_part`.
ScaledRope read_partial_rope(const JsonObject& config, int64_t head_dim, int64_t max_positions,
                             double default_part);

// The rope of the layers with full attention, then that of those with a window; plain or linear.
// Takes both `rope_parameters` by layer type, and the older `rope_theta` with `rope_scaling` for
// the first and `rope_local_base_freq` for the second.
std::vector<ScaledRope> read_global_and_local_ropes(const JsonObject& config, int64_t head_dim,
                                                    int64_t max_positions);

}  // namespace shardlm
