// Turns a GGUF header into a config. Only the files that define it include this.
#pragma once

#include <fmt/format.h>
#include <array>
#include <nlohmann/json.hpp>

#include "formats/gguf/config.h"

namespace shardlm::gguf {

struct Architecture {
  std::string_view name;
  std::string_view model_type;
  std::string_view model_class;
};

class ConfigReader {
 public:
  explicit ConfigReader(const ModelFile& file);

  int64_t layers() const;
  Json read();

 private:
  std::string own(std::string_view key) const {
    return fmt::format("{}.{}", architecture_.name, key);
  }

  bool is_hybrid() const { return architecture_.name.starts_with("qwen35") || is_always_mixture(); }
  bool has_experts() const { return architecture_.name.ends_with("moe") || is_always_mixture(); }
  bool is_always_mixture() const {
    return architecture_.name == "qwen3next" || architecture_.name == "qwen4exp";
  }

  void change_type(std::string_view model_type, std::string_view model_class) {
    config_.update({{"model_type", model_type}, {"architectures", {model_class}}});
  }

  int64_t size(std::string_view key) const {
    return metadata_.get<int64_t>(own(key), {1, 1 << 30});
  }
  int64_t size_or(std::string_view key, int64_t absent) const {
    return metadata_.has(own(key)) ? size(key) : absent;
  }
  double number_or(std::string_view key, double absent) const {
    return metadata_.find<double>(own(key)).value_or(absent);
  }

  void require(std::string_view key, double ours) const {
    if (number_or(key, ours) == ours) return;
    metadata_.refuse(own(key), fmt::format("only {} is implemented", ours));
  }

  // To llama.cpp, 0 is no factor.
  double factor_or_one(std::string_view key) const {
    return metadata_.is_set(own(key)) ? number_or(key, 1) : 1;
  }
  int64_t original_context() const {
    return size_or("rope.scaling.original_context_length", size("context_length"));
  }

  void refuse_ollamas_layout() const;
  void refuse_unimplemented() const;
  void read_outer();
  bool has_tensor(std::string_view ending) const;
  int64_t read_shared_sizes();
  void read_llama_like();
  void read_experts();
  void read_layer_types(std::string_view type, std::string_view key, int64_t interval);
  void read_recurrent_layers();
  void read_local_layers(int64_t usual_interval, double local_theta);

  // In config_rope.cpp.
  Json read_rope(int64_t head_dim) const;
  void add_yarn(Json& rope) const;
  std::vector<float> read_divisors(std::string_view name, bool are_allowed) const;
  void add_divisors(std::string_view short_name, std::string_view long_name, Json& rope) const;
  Json read_proportional_rope(int64_t head_dim) const;

  // In config_families.cpp.
  void read_gpt2();
  void read_mixtral();
  void read_granite();
  void read_ministral();
  void read_olmo();
  void read_phi();
  void read_qwen4();
  void read_ngrams();
  void read_gemma();
  void read_gpt_oss();

  // In config_gemma4.cpp.
  void read_gemma4();
  template <class IsSecond>
  std::array<int64_t, 2> sizes_of_two_kinds(std::string_view key, const IsSecond& is_second) const;
  void read_gemma4_heads(int64_t global_dim);

  const ModelFile& file_;
  const JsonObject& metadata_;
  const Architecture& architecture_;
  Json config_;
};

}  // namespace shardlm::gguf
