// The tensors of a saved LoRA adapter, checked against a model.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "formats/weights/safetensors.h"
#include "model/spec.h"

namespace shardlm {

struct StoredFactor {
  StoredTensor tensor;
  float scale = 1;

  // Times the scale.
  std::vector<float> read_rows(Range rows) const;
};

// The module's weight acts as weight + b * a.
struct ModuleFactors {
  StoredFactor a;
  StoredFactor b;

  int64_t rank() const { return a.tensor.shape[0]; }
};

// By the names of the weights that they adapt.
using AdapterFactors = std::map<std::string, ModuleFactors>;

// Throws InputError for an adapter that does not fit the model, that is more than plain LoRA, or
// that has a value which is not finite.
AdapterFactors open_adapter_factors(const ModelSpec& spec, const std::filesystem::path& folder);

}  // namespace shardlm
