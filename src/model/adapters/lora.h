// Low-rank adapters as PEFT defines them: a module's weight acts as weight + scale * B * A.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "model/spec.h"

namespace shardlm {

struct LoraSettings {
  int64_t rank = 0;
  double alpha = 0;
  // Ends of modules' names, such as "q_proj". Empty: every projection inside the layers.
  std::vector<std::string> targets;

  double scale() const { return alpha / static_cast<double>(rank); }
};

// A checkpoint's tensor is one module, so the slices of a fused tensor share an adapter.
struct LoraModule {
  // The weight's name without ".weight".
  std::string name;
  // [rank, inputs] and [outputs, rank], named NAME.lora_A.weight and NAME.lora_B.weight.
  Parameter a;
  Parameter b;
};

// PEFT's files, and what it puts before the name of each tensor.
constexpr std::string_view adapter_config_name = "adapter_config.json";
constexpr std::string_view adapter_weights_name = "adapter_model.safetensors";
constexpr std::string_view adapter_tensor_prefix = "base_model.model.";

// The adapter of that rank for the module which holds `weight`.
LoraModule lora_module_of(const Parameter& weight, int64_t rank);

// Whether `target` is the module's name, or its last parts.
bool names_module(std::string_view target, std::string_view module);

// The last parts of the modules' names, each once: "q_proj", "k_proj" and so on.
std::vector<std::string> module_kinds(const std::vector<LoraModule>& modules);

// In the order of the spec's parameters. Throws InputError for a target that names no projection.
std::vector<LoraModule> find_lora_modules(const ModelSpec& spec, const LoraSettings& settings);

}  // namespace shardlm
