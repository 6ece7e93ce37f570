// Qwen4's n-gram embeddings, which its config calls PLE.
#pragma once

#include "formats/json/json_object.h"
#include "model/families/llama_like.h"

namespace shardlm {

// Gives them to the layer of that index, if `ple_layer_ids` lists it. `module` is the layer's.
std::optional<NgramSpec> add_ngrams(LlamaBuilder& build, const JsonObject& config,
                                    const std::vector<bool>& recurs, const std::string& module,
                                    int64_t layer);

}  // namespace shardlm
