// tiktoken's vocabulary: a line for each token, with its bytes in base64 and then its rank.
#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace shardlm {

// The names under which transformers looks for one.
constexpr std::array tiktoken_file_names{"tiktoken.model", "tokenizer.model"};

// The second name is SentencePiece's too, and such a file does not count.
std::optional<std::filesystem::path> find_tiktoken_file(const std::filesystem::path& folder);

// The tokens' bytes, by their ranks. Throws InputError.
std::vector<std::string> read_tiktoken_file(const std::filesystem::path& file);

}  // namespace shardlm
