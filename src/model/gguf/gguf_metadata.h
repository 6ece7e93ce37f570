// A ModelSpec as a GGUF file's metadata.
#pragma once

#include <vector>

#include "formats/gguf/writer.h"
#include "model/spec.h"

namespace shardlm {

// The model's, or its sliding window if llama.cpp has none for that family.
int64_t gguf_context(const ModelSpec& spec);

void add_gguf_architecture(const ModelSpec& spec, gguf::HeaderWriter& header);

// The tensor rope_freqs.weight, or nothing if the rope needs none.
std::vector<float> gguf_rope_divisors(const ModelSpec& spec);

// Throws InputError, naming the difference, unless the model that was read back from a file
// computes what `spec` does.
void check_gguf_describes(const ModelSpec& spec, const ModelSpec& read_back);

}  // namespace shardlm
