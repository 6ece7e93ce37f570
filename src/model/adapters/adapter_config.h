// What PEFT's adapter_config.json says about the base model and about each module.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "model/adapters/lora.h"

namespace shardlm {

// Since this version of PEFT, A of a stack of experts is the factor that reads the input.
constexpr std::string_view stacked_layout_version = "0.19.1";

class AdapterConfig {
 public:
  // Throws InputError for a setting that would change the result and is not implemented.
  explicit AdapterConfig(const std::filesystem::path& folder);

  // As the file has it.
  const std::string& text() const { return text_; }
  // With the rank and the alpha of the modules that no pattern names.
  const LoraSettings& settings() const { return settings_; }
  bool is_dora() const { return is_dora_; }
  bool has_dropout() const { return has_dropout_; }
  // ensure_weight_tying.
  bool keeps_tying() const { return keeps_tying_; }
  // Whether its PEFT is older than stacked_layout_version, or does not say.
  bool predates_stacked_layout() const { return predates_stacked_layout_; }

  // Of a module, or of a tensor among target_parameters.
  int64_t rank(const std::string& module) const;
  double scale(const std::string& module) const;

  // Whether the module has an adapter. Unset where the config leaves that to a pattern.
  std::optional<bool> targets(const std::string& module) const;
  bool targets_parameter(const std::string& tensor) const;
  // Whether the tensor is in one of modules_to_save. Unset where that depends on PEFT's version:
  // older ones take "norm" for "input_layernorm" too.
  std::optional<bool> saves(const std::string& tensor) const;

 private:
  // An entry of rank_pattern or alpha_pattern.
  struct Override {
    std::function<bool(const std::string& module)> matches;
    double value = 0;
  };

  static double value_for(const std::string& module, const std::vector<Override>& overrides,
                          double fallback);

  std::string text_;
  LoraSettings settings_;
  std::vector<std::string> target_parameters_;
  bool is_dora_ = false;
  bool has_dropout_ = false;
  bool keeps_tying_ = false;
  bool predates_stacked_layout_ = true;
  bool scales_by_root_ = false;
  bool skips_some_targets_ = false;
  std::vector<Override> ranks_;
  std::vector<Override> alphas_;
};

// The folder, or the hub id with any revision, that the adapter names as its base, if it does.
std::optional<std::string> find_base_model(const std::filesystem::path& folder);

// Throws InputError, with what to type instead, if the folder holds an adapter and no model.
void refuse_adapter_as_model(const std::filesystem::path& folder);

}  // namespace shardlm
