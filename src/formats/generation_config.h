// The way a model's makers ask for it to be sampled.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace shardlm {

// What a model does not set has no effect, though transformers would take a top_k of 50.
struct GenerationConfig {
  std::vector<int32_t> eos_ids;
  // If false the choice is greedy, and temperature, top_k, top_p and min_p have no effect.
  bool do_sample = false;
  float temperature = 1;
  // 0 keeps every token.
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  std::optional<int64_t> max_new_tokens;
  std::vector<std::string> stop_strings;
  // Keys that would change transformers' output and that are not applied here: "num_beams".
  std::vector<std::string> unsupported;
};

// Reads generation_config.json, or config.json if there is none.
GenerationConfig read_generation_config(const std::filesystem::path& folder);

}  // namespace shardlm
