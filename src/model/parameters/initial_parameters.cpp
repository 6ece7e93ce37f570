#include "model/parameters/initial_parameters.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "formats/model_config.h"
#include "model/parameters/random_bits.h"

namespace shardlm {
namespace {

// Strictly between 0 and 1.
double uniform(uint32_t bits) {
  return (bits + 0.5) * 0x1p-32;
}

// The Box-Muller transform. Working in double hides the last bits of libm, which vary by host.
void fill_normal(uint64_t key, double deviation, std::span<float> row) {
  for (size_t column = 0; column < row.size(); column += 2) {
    const uint64_t bits = random_bits(key, column);
    const double radius = deviation * std::sqrt(-2 * std::log(uniform(bits >> 32)));
    const double angle = 2 * std::numbers::pi * uniform(static_cast<uint32_t>(bits));
    const double first = radius * std::cos(angle);
    const double second = radius * std::sin(angle);
    row[column] = static_cast<float>(first);
    if (column + 1 < row.size()) row[column + 1] = static_cast<float>(second);
  }
}

void fill_uniform(uint64_t key, double bound, std::span<float> row) {
  for (size_t column = 0; column < row.size(); ++column) {
    row[column] = static_cast<float>(bound * ((2 * uniform(random_bits(key, column) >> 32)) - 1));
  }
}

class SeededRows : public ParameterSource {
 public:
  explicit SeededRows(uint64_t seed) : seed_(seed) {}

  DType dtype(const Parameter& /*parameter*/) const final { return DType::f32; }

  void read_rows(const Parameter& parameter, Range rows, std::span<std::byte> target) const final {
    std::vector<float> values(parameter.columns);
    const size_t row_bytes = values.size() * sizeof(float);
    invariant(target.size() == rows.size() * row_bytes, "the target fits the rows");
    const uint64_t tensor_key = random_bits(hash_name(parameter.name), seed_);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      fill_row(parameter, row, random_bits(tensor_key, parameter.first_row + row), values);
      std::memcpy(&target[(row - rows.begin) * row_bytes], values.data(), row_bytes);
    }
  }

 private:
  // `key` differs for each seed, tensor and row.
  virtual void fill_row(const Parameter& parameter, int64_t row, uint64_t key,
                        std::span<float> values) const = 0;

  uint64_t seed_;
};

class InitialModel final : public SeededRows {
 public:
  InitialModel(const JsonObject& config, const ModelSpec& spec, uint64_t seed)
      : SeededRows(seed),
        embedding_name_(spec.parameters.at(spec.embedding).name),
        padding_row_(spec.padding_id) {
    if (config.is_set("initializer_range")) {
      deviation_ = config.get<double>("initializer_range", {0, 1e3});
    }
    residual_deviation_ = deviation_ / std::sqrt(2.0 * static_cast<double>(spec.layers.size()));
  }

 private:
  void fill_row(const Parameter& parameter, int64_t row, uint64_t key,
                std::span<float> values) const override {
    if (parameter.name.ends_with(".A_log")) {
      // DeltaNet's rates of decay are uniform from 0.01 to 16.
      values[0] = static_cast<float>(std::log(0.01 + (15.99 * uniform(key >> 32))));
    } else if (parameter.is_vector) {
      const bool is_one = parameter.is_gain || parameter.name.ends_with(".weight") ||
                          parameter.name.ends_with(".dt_bias");
      values[0] = is_one ? 1 - parameter.offset : 0;
    } else if (parameter.name.ends_with(".ple.conv1d.weight") ||
               (row == padding_row_ && (parameter.is_table || parameter.name == embedding_name_))) {
      std::ranges::fill(values, 0.0F);
    } else {
      const bool is_scaled = parameter.name.ends_with(".c_proj.weight");
      fill_normal(key, is_scaled ? residual_deviation_ : deviation_, values);
    }
  }

  std::string embedding_name_;
  double deviation_ = 0.02;
  // GPT-2 shrinks the projections that add to the residual.
  double residual_deviation_ = 0;
  std::optional<int64_t> padding_row_;
};

class InitialAdapter final : public SeededRows {
 public:
  using SeededRows::SeededRows;

 private:
  // One factor is zero, so that training starts from the model as it is.
  void fill_row(const Parameter& parameter, int64_t /*row*/, uint64_t key,
                std::span<float> values) const override {
    const std::string& name = parameter.name;
    if (name.ends_with(".lora_B.weight") || name.ends_with(".lora_embedding_A")) {
      std::ranges::fill(values, 0.0F);
    } else if (name.ends_with(".lora_embedding_B")) {
      fill_normal(key, 1, values);
    } else {
      fill_uniform(key, 1 / std::sqrt(static_cast<double>(parameter.columns)), values);
    }
  }
};

}  // namespace

std::unique_ptr<ParameterSource> initial_parameters(const std::filesystem::path& folder,
                                                    const ModelSpec& spec, uint64_t seed) {
  return std::make_unique<InitialModel>(read_text_config(folder), spec, seed);
}

std::unique_ptr<ParameterSource> initial_adapter_parameters(uint64_t seed) {
  return std::make_unique<InitialAdapter>(seed);
}

}  // namespace shardlm
