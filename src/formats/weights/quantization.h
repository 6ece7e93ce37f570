// What a config says about how its checkpoint is quantized. Only block-scaled FP8 and gpt-oss's
// MXFP4 can be read.
#pragma once

#include <cstdint>
#include <optional>

#include "formats/json/json_object.h"

namespace shardlm {

// The weights that share one scale.
struct ScaleBlock {
  int64_t rows = 0;
  int64_t columns = 0;
};

constexpr int64_t mxfp4_block_columns = 32;

bool has_mxfp4_experts(const JsonObject& config);

// Nothing if the checkpoint is not quantized. Throws InputError, naming the kind, for any other.
std::optional<ScaleBlock> read_fp8_block(const JsonObject& config);

}  // namespace shardlm
