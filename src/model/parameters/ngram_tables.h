// Where the values of a spec's n-gram tables come from. Copies of the spec then share them.
#pragma once

#include <array>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "model/parameters/parameter_source.h"

namespace shardlm {

// Maps the checkpoint's, and takes its multipliers. Throws InputError unless they fit the config.
void open_ngram_tables(const std::filesystem::path& folder, ModelSpec& spec);

// Each row is made when it is looked up, by a source that can make any parameter.
void generate_ngram_tables(const std::shared_ptr<const ParameterSource>& source, ModelSpec& spec);

// Sets each one's stored_bytes. With no weights at hand, it goes by the config.
void measure_ngram_tables(const std::filesystem::path& folder, ModelSpec& spec);

// What a checkpoint stores of the hash, as I64.
struct HashBuffer {
  std::string name;
  std::vector<int64_t> values;
};

// The multipliers come first.
std::array<HashBuffer, 3> hash_buffers_of(const NgramTable& table);

}  // namespace shardlm
