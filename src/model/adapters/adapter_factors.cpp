#include "model/adapters/adapter_factors.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <string_view>
#include <system_error>

#include "base/error.h"
#include "formats/json/json_object.h"
#include "formats/weights/tensor_names.h"
#include "model/adapters/adapter_config.h"
#include "model/parameters/checkpoint.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

TensorTable open_adapter_weights(const fs::path& folder) {
  std::error_code ignored;
  const fs::path path = folder / adapter_weights_name;
  if (!exists(path, ignored) && exists(folder / "adapter_model.bin", ignored)) {
    throw InputError(
        "{}: adapter_model.bin is not in the safetensors format; load the adapter with PEFT and "
        "call save_pretrained",
        folder.string());
  }
  return open_safetensors(path);
}

std::string stored_name(const Parameter& factor) {
  return std::string(adapter_tensor_prefix) + factor.name;
}

constexpr std::string_view misfit_advice =
    "give the model that the adapter was trained on as --model";

// Takes it out of `tensors`.
StoredFactor take_factor(TensorTable& tensors, const Parameter& factor, float scale,
                         const fs::path& folder) {
  auto entry = tensors.extract(stored_name(factor));
  if (entry.empty()) {
    throw InputError("{}: the adapter lacks {}; {}", folder.string(), factor.name, misfit_advice);
  }
  const StoredTensor& tensor = entry.mapped();
  if (!tensor.dtype) {
    throw InputError("{}: {} has type {}, but only F32, F16 and BF16 are supported",
                     tensor.file->path().string(), factor.name, tensor.dtype_name);
  }
  if (tensor.shape != stored_shape(factor)) {
    throw InputError("{}: {} has shape {}, but the model and {} call for {}; {}",
                     tensor.file->path().string(), factor.name, describe_shape(tensor.shape),
                     adapter_config_name, describe_shape(stored_shape(factor)), misfit_advice);
  }
  StoredFactor stored{tensor, scale};
  const auto is_finite = [](float value) { return std::isfinite(value); };
  if (!std::ranges::all_of(stored.read_rows({0, factor.rows}), is_finite)) {
    throw InputError(
        "{}: {} has values that are not finite (NaN or infinity); use an earlier checkpoint of the "
        "adapter, or train it again at a lower learning rate",
        tensor.file->path().string(), factor.name);
  }
  return stored;
}

std::string why_unused(std::string_view name) {
  if (name.ends_with(".bias")) return "trained biases are not supported";
  const auto has = [&](std::string_view part) { return name.find(part) != std::string_view::npos; };
  if (has("embed") || has(".wte.") || has(".wpe.") || has(".lm_head.")) {
    return "adapters and saved copies of the embedding or the head are not supported";
  }
  if (has(".lora_A.") || has(".lora_B.")) {
    return fmt::format("the model has no such projection among target_modules; {}", misfit_advice);
  }
  return "only lora_A and lora_B are supported";
}

}  // namespace

std::vector<float> StoredFactor::read_rows(Range rows) const {
  const DType dtype = tensor.dtype.value();
  const Range elements = rows.scaled(tensor.shape[1]);
  std::vector<std::byte> stored(elements.size() * size_of(dtype));
  tensor.read(elements.begin * size_of(dtype), stored);
  std::vector<float> values(elements.size());
  widen(dtype, stored.data(), values);
  for (float& value : values) {
    value *= scale;
  }
  return values;
}

AdapterFactors open_adapter_factors(const ModelSpec& spec, const fs::path& folder) {
  const AdapterConfig config(folder);
  TensorTable tensors = open_adapter_weights(folder);
  // Targets such as q_proj take in a vision tower's projections too.
  std::erase_if(tensors, [](const auto& entry) {
    const std::string_view name = entry.first;
    return name.starts_with(adapter_tensor_prefix) &&
           !skipped_part_of(name.substr(adapter_tensor_prefix.size())).empty();
  });
  const TextModelNames names = TextModelNames::found_in(tensors, adapter_tensor_prefix);

  // To PEFT, stacked experts are no modules, so a target such as up_proj passes them by.
  std::set<std::string_view> experts;
  for (const Parameter& weight : spec.parameters) {
    if (weight.stacked) experts.insert(weight.name);
  }

  AdapterFactors factors;
  for (LoraModule& module : find_lora_modules(spec, {})) {
    const std::string weight_name = module.name + ".weight";
    for (std::string* name : {&module.name, &module.a.name, &module.b.name}) {
      *name = names.stored(*name);
    }
    const bool is_stored = tensors.contains(stored_name(module.a));
    if (!is_stored && experts.contains(weight_name)) continue;
    if (!config.targets(module.name).value_or(is_stored)) continue;
    module.a.rows = module.b.columns = config.rank(module.name);
    const auto scale = static_cast<float>(config.scale(module.name));
    factors[weight_name] = {.a = take_factor(tensors, module.a, 1, folder),
                            .b = take_factor(tensors, module.b, scale, folder)};
  }
  if (!tensors.empty()) {
    const auto& [name, tensor] = *tensors.begin();
    throw InputError("{}: holds {}, but {}", tensor.file->path().string(), printable(name),
                     why_unused(name));
  }
  if (factors.empty()) throw InputError("{}: the adapter holds no weights", folder.string());
  return factors;
}

}  // namespace shardlm
