// Reads a config's rotary position embedding: plain, or with linear, Llama 3, LongRoPE or YaRN
// scaling.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "formats/json/json_object.h"
#include "model/spec.h"

namespace shardlm {

// Its context is `max_positions`, or more where YaRN stretches the original context past that, or
// less where LongRoPE has another rope for the rest.
struct ConfiguredRope : ScaledRope {
  std::optional<ScaledRope> longer;
};

struct RopeDefaults {
  double theta = 10000;
  // Phi-3's config class has this value for `original_max_position_embeddings`, and takes the types
  // su and yarn for longrope.
  std::optional<int64_t> phi_context;
};

// Takes both `rope_parameters` and the older `rope_theta` with `rope_scaling`.
ConfiguredRope read_rope(const JsonObject& config, int64_t head_dim, int64_t max_positions,
                         RopeDefaults defaults = {});

// Likewise, for a family whose `defaults` have a theta, and a scaling for a config that names none.
ConfiguredRope read_rope_or(const JsonObject& defaults, const JsonObject& config, int64_t head_dim,
                            int64_t max_positions);

// Likewise, for a family that turns only the first part of each head: `partial_rotary_factor` of
// it, or `default_part`.
ConfiguredRope read_partial_rope(const JsonObject& config, int64_t head_dim, int64_t max_positions,
                                 double default_part, RopeDefaults defaults = {});

// The rope of the layers with full attention, then that of those with a window; plain or linear.
// Takes both `rope_parameters` by layer type, and the older `rope_theta` with `rope_scaling` for
// the first and `rope_local_base_freq` for the second.
std::vector<ConfiguredRope> read_global_and_local_ropes(const JsonObject& config, int64_t head_dim,
                                                        int64_t max_positions);

// The same two with any scaling, and `default_theta` for both.
std::vector<ConfiguredRope> read_ropes_by_layer_type(const JsonObject& config, int64_t head_dim,
                                                     int64_t max_positions, double default_theta);

// The same two for Gemma 4, whose heads differ by type. A `proportional` rope has the frequencies
// of the whole head, but turns only `partial_rotary_factor` of its pairs.
std::vector<ConfiguredRope> read_proportional_ropes(const JsonObject& config, int64_t global_dim,
                                                    int64_t local_dim, int64_t max_positions);

}  // namespace shardlm
