#include "formats/generation_config.h"

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>
#include <string_view>

#include "formats/json/json_object.h"
#include "formats/model_files.h"

namespace shardlm {
namespace {

constexpr int64_t largest_int = std::numeric_limits<int32_t>::max();

// Each has no effect when it is false, 0 or empty.
constexpr auto unsupported_unless_off = std::to_array<std::string_view>({
    "bad_words_ids",
    "begin_suppress_tokens",
    "constraints",
    "dola_layers",
    "encoder_no_repeat_ngram_size",
    "epsilon_cutoff",
    "eta_cutoff",
    "exponential_decay_length_penalty",
    "force_words_ids",
    "max_time",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "penalty_alpha",
    "sequence_bias",
    "suppress_tokens",
    "token_healing",
    "top_h",
    "watermarking_config",
});

constexpr auto unsupported_unless_one = std::to_array<std::string_view>({
    "encoder_repetition_penalty",
    "guidance_scale",
    "num_beam_groups",
    "num_beams",
    "num_return_sequences",
    "typical_p",
});

std::vector<std::string> find_unsupported(const JsonObject& file) {
  std::vector<std::string> keys;
  for (const std::string_view key : unsupported_unless_off) {
    if (file.is_set(key)) keys.emplace_back(key);
  }
  for (const std::string_view key : unsupported_unless_one) {
    if (file.find<double>(key).value_or(1) != 1) keys.emplace_back(key);
  }
  for (const std::string_view key : {"forced_bos_token_id", "forced_eos_token_id"}) {
    if (file.has(key)) keys.emplace_back(key);
  }
  // Older versions of transformers wrote their default of 20 into every config.
  if (!file.has("max_new_tokens") && file.find<double>("max_length").value_or(20) != 20) {
    keys.emplace_back("max_length");
  }
  std::ranges::sort(keys);
  return keys;
}

template <class T>
std::vector<T> one_or_many(const JsonObject& file, std::string_view key) {
  if (!file.has(key)) return {};
  if (file.is_list(key)) return file.get<std::vector<T>>(key);
  return {file.get<T>(key)};
}

std::vector<int32_t> read_eos_ids(const JsonObject& file) {
  std::vector<int32_t> ids;
  for (const int64_t id : one_or_many<int64_t>(file, "eos_token_id")) {
    if (id > largest_int) file.refuse("eos_token_id", "no vocabulary is that large");
    // Some models write -1 for none.
    if (id >= 0) ids.push_back(static_cast<int32_t>(id));
  }
  return ids;
}

void read_float(const JsonObject& file, std::string_view key, Limits<double> limits, float& value) {
  value = static_cast<float>(file.find(key, limits).value_or(value));
}

// A multimodal model's text_config gives what the outer config leaves unset.
JsonObject read_from_model_config(const std::filesystem::path& path) {
  JsonObject outer = read_model_object(path);
  if (!outer.find<JsonObject>("text_config")) return outer;
  const Json whole = read_model_json(path);
  Json merged = whole.at("text_config");
  for (const auto& [key, value] : whole.items()) {
    if (!value.is_null()) merged[key] = value;
  }
  return JsonObject::parse(merged.dump(), path.string());
}

}  // namespace

GenerationConfig read_generation_config(const std::filesystem::path& folder) {
  const std::filesystem::path own_file = folder / "generation_config.json";
  const JsonObject file = has_model_file(own_file) ? read_model_object(own_file)
                                                   : read_from_model_config(folder / "config.json");

  GenerationConfig config;
  config.eos_ids = read_eos_ids(file);
  config.do_sample = file.find<bool>("do_sample").value_or(config.do_sample);
  read_float(file, "temperature", {0, 1e6}, config.temperature);
  read_float(file, "top_p", {0, 1}, config.top_p);
  read_float(file, "min_p", {0, 1}, config.min_p);
  read_float(file, "repetition_penalty", {1e-6, 1e6}, config.repetition_penalty);
  // Configs written for other engines turn it off with -1.
  const int64_t top_k = file.find<int64_t>("top_k", {-1, largest_int}).value_or(config.top_k);
  config.top_k = std::max(static_cast<int>(top_k), 0);
  config.max_new_tokens = file.find<int64_t>("max_new_tokens", {1, largest_int});
  config.stop_strings = one_or_many<std::string>(file, "stop_strings");
  if (std::ranges::any_of(config.stop_strings, &std::string::empty)) {
    file.refuse("stop_strings", "a stop string cannot be empty");
  }
  config.unsupported = find_unsupported(file);
  return config;
}

}  // namespace shardlm
