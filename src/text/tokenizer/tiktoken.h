// Makes of tiktoken's vocabulary the tokenizer that transformers makes of it.
#pragma once

#include <filesystem>
#include <string>

namespace shardlm {

// The text of a tokenizer.json, with the added tokens of the settings beside the file. Throws
// InputError.
std::string convert_tiktoken(const std::filesystem::path& file);

}  // namespace shardlm
