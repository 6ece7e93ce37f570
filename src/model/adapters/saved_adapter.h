// An adapter that PEFT or shardlm saved, matched with a model's parameters.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "model/adapters/adapter_config.h"
#include "model/adapters/adapter_tensors.h"
#include "model/adapters/lora.h"

namespace shardlm {

struct SavedModule {
  LoraModule module;
  // In the shapes of the module's own.
  StoredMatrix a;
  StoredMatrix b;
  // DoRA's: for each output, the length that its weights have with the term added.
  std::optional<StoredMatrix> magnitudes;
};

struct SavedAdapter {
  AdapterConfig config;
  TextModelNames names;
  std::vector<SavedModule> modules;
  // The parameters of modules_to_save.
  std::vector<ParameterId> saved;
  // What takes the place of the model's values, by the parameters' names: those, and the copies of
  // an embedding and a head that PEFT adds. A fused tensor is whole.
  std::map<std::string, StoredMatrix> replaced;
  // Those copies, and what belongs to a vision tower, by their names in the file.
  TensorTable untrained;

  AdapterPlan plan() const;
  // Reads every factor, and throws InputError if a value is not finite.
  void check_factors() const;
};

enum class AdapterUse { inference, merging, training };

// Reads no values. It changes `spec` as the adapter changes the model: its vocabulary, whether its
// head is tied, and the formats of coded matrices that get other values. Throws InputError for an
// adapter that does not fit the model or that use.
SavedAdapter open_adapter(const std::filesystem::path& folder, ModelSpec& spec, AdapterUse use);

// What comes before ".lora_A.weight" in PEFT's name for the factors of a stack of experts. It wraps
// their module once for each stack, and the gates' and ups' comes first.
std::string stacked_factors_name(const std::string& stack, bool has_adapted_down);

}  // namespace shardlm
