// A Gated DeltaNet layer, as Qwen's checkpoints name its parts.
#pragma once

#include <string>

#include "formats/json/json_object.h"
#include "model/spec.h"

namespace shardlm {

DeltaNetSpec add_delta_net(ModelSpec& spec, const JsonObject& config, const std::string& module,
                           bool is_fused_by_key_head);

}  // namespace shardlm
