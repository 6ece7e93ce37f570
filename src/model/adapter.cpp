#include "model/adapter.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "base/error.h"
#include "formats/json_object.h"
#include "formats/safetensors.h"
#include "formats/tensor_names.h"
#include "model/adapter_config.h"
#include "model/checkpoint.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

// The sums of this many columns stay in registers.
constexpr int64_t tile_columns = 32;
using Tile = std::array<float, tile_columns>;

struct Factors {
  StoredTensor a;
  StoredTensor b;
  float scale = 0;
};

std::vector<float> read_matrix_rows(const StoredTensor& matrix, Range rows) {
  const DType dtype = matrix.dtype.value();
  const Range elements = rows.scaled(matrix.shape[1]);
  std::vector<std::byte> stored(elements.size() * size_of(dtype));
  matrix.read(elements.begin * size_of(dtype), stored);
  std::vector<float> values(elements.size());
  widen(dtype, stored.data(), values);
  return values;
}

// A's columns in tiles, with each tile's rows together. The last is padded with zeros.
std::vector<Tile> read_tiles(const StoredTensor& a) {
  const int64_t rank = a.shape[0];
  const int64_t columns = a.shape[1];
  const std::vector<float> values = read_matrix_rows(a, {0, rank});
  std::vector<Tile> tiles(divide_up(columns, tile_columns) * rank);
  auto tile = tiles.begin();
  for (int64_t first = 0; first < columns; first += tile_columns) {
    for (int64_t row = 0; row < rank; ++row, ++tile) {
      std::copy_n(&values[(row * columns) + first], std::min(tile_columns, columns - first),
                  tile->begin());
    }
  }
  return tiles;
}

// Each element is summed on its own, in the order of the rank.
void add_product(std::span<const float> b_row, const Tile* a_tiles, float scale,
                 std::span<float> row) {
  for (int64_t first = 0; first < std::ssize(row); first += tile_columns) {
    Tile sums{};
    for (const float factor : b_row) {
      const Tile& tile = *a_tiles++;
      for (size_t column = 0; column < tile_columns; ++column) {
        sums[column] += factor * tile[column];
      }
    }
    const int64_t count = std::min(tile_columns, std::ssize(row) - first);
    for (int64_t column = 0; column < count; ++column) {
      row[first + column] += scale * sums[column];
    }
  }
}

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
StoredTensor take_factor(TensorTable& tensors, const Parameter& factor, const fs::path& folder) {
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
  return tensor;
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

// By the names of the weights that they adapt.
std::map<std::string, Factors> open_factors(const ModelSpec& spec, const fs::path& folder) {
  std::error_code ignored;
  if (!is_directory(folder, ignored)) {
    throw InputError("{}: is not a folder; an adapter is a folder with {} and {}", folder.string(),
                     adapter_config_name, adapter_weights_name);
  }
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

  std::map<std::string, Factors> factors;
  for (LoraModule& module : find_lora_modules(spec, {})) {
    const std::string weight_name = module.name + ".weight";
    for (std::string* name : {&module.name, &module.a.name, &module.b.name}) {
      *name = names.stored(*name);
    }
    const bool is_stored = tensors.contains(stored_name(module.a));
    if (!is_stored && experts.contains(weight_name)) continue;
    if (!config.targets(module.name).value_or(is_stored)) continue;
    module.a.rows = module.b.columns = config.rank(module.name);
    factors[weight_name] = {.a = take_factor(tensors, module.a, folder),
                            .b = take_factor(tensors, module.b, folder),
                            .scale = static_cast<float>(config.scale(module.name))};
  }
  if (!tensors.empty()) {
    const auto& [name, tensor] = *tensors.begin();
    throw InputError("{}: holds {}, but {}", tensor.file->path().string(), printable(name),
                     why_unused(name));
  }
  if (factors.empty()) throw InputError("{}: the adapter holds no weights", folder.string());
  return factors;
}

class AdaptedParameters final : public ParameterSource {
 public:
  AdaptedParameters(std::unique_ptr<ParameterSource> base, std::map<std::string, Factors> factors)
      : base_(std::move(base)), factors_(std::move(factors)) {}

  DType dtype(const Parameter& parameter) const override {
    return factors_.contains(parameter.name) ? DType::f32 : base_->dtype(parameter);
  }

  void read_rows(const Parameter& parameter, Range rows,
                 std::span<std::byte> target) const override {
    const auto found = factors_.find(parameter.name);
    if (found == factors_.end()) {
      base_->read_rows(parameter, rows, target);
      return;
    }
    const Factors& factors = found->second;
    const int64_t rank = factors.a.shape[0];
    const std::vector<Tile> a = read_tiles(factors.a);
    const std::vector<float> b = read_matrix_rows(
        factors.b, {parameter.first_row + rows.begin, parameter.first_row + rows.end});

    // The model's rows go at the target's end, where no merged row reaches one that is still
    // unread.
    const DType stored_dtype = base_->dtype(parameter);
    const int64_t stored_row_bytes = parameter.columns * size_of(stored_dtype);
    std::vector<float> values(parameter.columns);
    const std::span<const std::byte> merged = std::as_bytes(std::span(values));
    invariant(target.size() == rows.size() * merged.size(), "the target fits the rows");
    const std::span<std::byte> stored = target.last(rows.size() * stored_row_bytes);
    base_->read_rows(parameter, rows, stored);
    for (int64_t row = 0; row < rows.size(); ++row) {
      widen(stored_dtype, &stored[row * stored_row_bytes], values);
      add_product(std::span(b).subspan(row * rank, rank), a.data(), factors.scale, values);
      std::ranges::copy(merged, &target[row * merged.size()]);
    }
  }

 private:
  std::unique_ptr<ParameterSource> base_;
  std::map<std::string, Factors> factors_;
};

}  // namespace

std::unique_ptr<ParameterSource> with_adapter(std::unique_ptr<ParameterSource> base,
                                              const ModelSpec& spec, const fs::path& folder) {
  return std::make_unique<AdaptedParameters>(std::move(base), open_factors(spec, folder));
}

void refuse_adapter_as_model(const fs::path& folder) {
  std::error_code ignored;
  const auto has = [&](std::string_view name) { return exists(folder / name, ignored); };
  if (!has(adapter_config_name) || has("model.safetensors") ||
      has("model.safetensors.index.json")) {
    return;
  }
  const JsonObject config = JsonObject::read(folder / adapter_config_name);
  constexpr std::string_view key = "base_model_name_or_path";
  throw InputError(
      "{0} is an adapter, not a whole model. Give `--model {1} --adapter {0}` to generate or chat, "
      "or to merge, which makes a whole model of them",
      folder.string(), config.is_set(key) ? config.get<std::string>(key) : "BASE");
}

}  // namespace shardlm
