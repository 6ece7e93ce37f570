// Low-rank adapters as PEFT defines them: a module's weight acts as weight + scale * B * A.
#pragma once

#include <cstdint>
#include <string>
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

// In the order of the spec's parameters. Throws InputError for a target that names no projection.
std::vector<LoraModule> find_lora_modules(const ModelSpec& spec, const LoraSettings& settings);

}  // namespace shardlm
