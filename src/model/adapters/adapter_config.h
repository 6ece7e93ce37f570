// What PEFT's adapter_config.json says about the base model and about each module.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "model/adapters/lora.h"

namespace shardlm {

class AdapterConfig {
 public:
  // Throws InputError for a setting that would change the result and is not implemented.
  explicit AdapterConfig(const std::filesystem::path& folder);

  int64_t rank(const std::string& module) const;
  double scale(const std::string& module) const;

  // Whether the module has an adapter. Unset where the config leaves that to a pattern.
  std::optional<bool> targets(const std::string& module) const;

 private:
  // An entry of rank_pattern or alpha_pattern.
  struct Override {
    std::function<bool(const std::string& module)> matches;
    double value = 0;
  };

  static double value_for(const std::string& module, const std::vector<Override>& overrides,
                          double fallback);

  LoraSettings settings_;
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
