// A ModelSpec as a GGUF file's metadata.
#pragma once

#include <string_view>
#include <vector>

#include "formats/gguf/writer.h"
#include "model/spec.h"

namespace shardlm {

// The model's, or its sliding window if llama.cpp has none for that family.
int64_t gguf_context(const ModelSpec& spec);

void add_gguf_architecture(const ModelSpec& spec, gguf::HeaderWriter& header);

struct RopeDivisors {
  std::string_view tensor;
  std::vector<float> values;
};

// What divides each frequency, where the header's keys cannot say it. Usually there are none.
std::vector<RopeDivisors> gguf_rope_divisors(const ModelSpec& spec);

// Throws InputError, naming the difference, unless the model that was read back from a file
// computes what `spec` does.
void check_gguf_describes(const ModelSpec& spec, const ModelSpec& read_back);

}  // namespace shardlm
