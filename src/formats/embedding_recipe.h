// How a model that was trained to embed makes one vector of a text, as sentence-transformers'
// files or a GGUF file's metadata state it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace shardlm {

// Of the last hidden states. The weighted mean weighs each by its position, counted from 1.
enum class Pooling : uint8_t { first, max, mean, sum_over_root, weighted_mean, last };

struct EmbeddingRecipe {
  // Their vectors are put end to end.
  std::vector<Pooling> poolings;
  bool normalizes = false;
  // Comes before every text.
  std::string prompt;
  // A text is a user's message, and the prompt a system message.
  bool uses_chat_template = false;
  std::optional<int64_t> max_tokens;
  // So many of the vector's first elements are kept.
  std::optional<int64_t> dimensions;
};

constexpr const char* sentence_modules_name = "modules.json";

// The other files that a folder with that one may have for its recipe, by their paths in it.
std::vector<std::string> list_recipe_files(const std::filesystem::path& folder);

// None if the model states no pooling. Throws InputError for a recipe that we cannot follow.
std::optional<EmbeddingRecipe> read_embedding_recipe(const std::filesystem::path& model);

}  // namespace shardlm
