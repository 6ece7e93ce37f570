#include "model/adapters/adapter.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "model/adapters/adapter_factors.h"
#include "model/adapters/lora.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

// The sums of this many columns stay in registers.
constexpr int64_t tile_columns = 32;
using Tile = std::array<float, tile_columns>;

// A's columns in tiles, with each tile's rows together. The last is padded with zeros.
std::vector<Tile> read_tiles(const StoredFactor& a) {
  const int64_t rank = a.tensor.shape[0];
  const int64_t columns = a.tensor.shape[1];
  const std::vector<float> values = a.read_rows({0, rank});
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
void add_product(std::span<const float> b_row, const Tile* a_tiles, std::span<float> row) {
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
      row[first + column] += sums[column];
    }
  }
}

// The rows of a factor itself.
void read_own(const StoredFactor& factor, const ParameterSource& /*base*/,
              const Parameter& /*parameter*/, Range rows, std::span<std::byte> target) {
  const std::vector<float> values = factor.read_rows(rows);
  invariant(target.size() == values.size() * sizeof(float), "the target fits the rows");
  std::ranges::copy(std::as_bytes(std::span(values)), target.begin());
}

// The rows of a weight, with its adapter merged in.
void read_own(const ModuleFactors& factors, const ParameterSource& base, const Parameter& parameter,
              Range rows, std::span<std::byte> target) {
  const int64_t rank = factors.rank();
  const int64_t first_row = parameter.first_row + rows.begin;
  const std::vector<Tile> a = read_tiles(factors.a);
  const std::vector<float> b = factors.b.read_rows({first_row, first_row + rows.size()});

  // The model's rows go at the target's end, where no merged row reaches one that is still
  // unread.
  const DType stored_dtype = base.dtype(parameter);
  const int64_t stored_row_bytes = parameter.columns * size_of(stored_dtype);
  std::vector<float> values(parameter.columns);
  const std::span<const std::byte> merged = std::as_bytes(std::span(values));
  invariant(target.size() == rows.size() * merged.size(), "the target fits the rows");
  const std::span<std::byte> stored = target.last(rows.size() * stored_row_bytes);
  base.read_rows(parameter, rows, stored);
  for (int64_t row = 0; row < rows.size(); ++row) {
    widen(stored_dtype, &stored[row * stored_row_bytes], values);
    add_product(std::span(b).subspan(row * rank, rank), a.data(), values);
    if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
      throw InputError(
          "{} is not finite with the adapter added; check the model and the adapter's "
          "lora_alpha",
          parameter.name);
    }
    std::ranges::copy(merged, &target[row * merged.size()]);
  }
}

// Has parameters of its own, in f32, and leaves the others to the base.
template <class Map>
class Overlay final : public ParameterSource {
 public:
  Overlay(std::unique_ptr<ParameterSource> base, Map own)
      : base_(std::move(base)), own_(std::move(own)) {}

  DType dtype(const Parameter& parameter) const override {
    return own_.contains(parameter.name) ? DType::f32 : base_->dtype(parameter);
  }

  void read_rows(const Parameter& parameter, Range rows,
                 std::span<std::byte> target) const override {
    if (const auto found = own_.find(parameter.name); found != own_.end()) {
      read_own(found->second, *base_, parameter, rows, target);
    } else {
      base_->read_rows(parameter, rows, target);
    }
  }

  void read_coded_rows(const Parameter& parameter, Range rows,
                       std::span<std::byte> target) const override {
    invariant(!own_.contains(parameter.name), "a merged weight has no coded format");
    base_->read_coded_rows(parameter, rows, target);
  }

 private:
  std::unique_ptr<ParameterSource> base_;
  Map own_;
};

}  // namespace

std::unique_ptr<ParameterSource> attach_adapter(std::unique_ptr<ParameterSource> base,
                                                ModelSpec& spec, const fs::path& folder) {
  const AdapterFactors factors = open_adapter_factors(spec, folder);
  std::map<std::string, StoredFactor> by_name;
  for (Parameter& weight : spec.parameters) {
    const auto found = factors.find(weight.name);
    if (found == factors.end()) continue;
    weight.adapter_rank = found->second.rank();
    const LoraModule module = lora_module_of(weight, weight.adapter_rank);
    by_name.emplace(module.a.name, found->second.a);
    by_name.emplace(module.b.name, found->second.b);
  }
  return std::make_unique<Overlay<decltype(by_name)>>(std::move(base), std::move(by_name));
}

std::unique_ptr<ParameterSource> merge_adapter(std::unique_ptr<ParameterSource> base,
                                               const ModelSpec& spec, const fs::path& folder) {
  return std::make_unique<Overlay<AdapterFactors>>(std::move(base),
                                                   open_adapter_factors(spec, folder));
}

}  // namespace shardlm
