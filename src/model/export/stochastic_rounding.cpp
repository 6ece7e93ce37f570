#include "model/export/stochastic_rounding.h"

#include <cstdint>
#include <cstring>
#include <utility>

#include "formats/model_config.h"
#include "model/parameters/random_bits.h"

namespace shardlm {
namespace {

class RoundedParameters final : public ParameterSource {
 public:
  explicit RoundedParameters(std::unique_ptr<ParameterSource> source)
      : source_(std::move(source)) {}

  DType dtype(const Parameter& parameter) const override { return source_->dtype(parameter); }

  void read_rows(const Parameter& parameter, Range rows,
                 std::span<std::byte> target) const override {
    source_->read_rows(parameter, rows, target);
    if (parameter.is_vector || parameter.is_filter || dtype(parameter) != DType::f32) return;
    round_stochastically(parameter.name, (parameter.first_row + rows.begin) * parameter.columns,
                         target);
  }

  void read_coded_rows(const Parameter& parameter, Range rows,
                       std::span<std::byte> target) const override {
    source_->read_coded_rows(parameter, rows, target);
  }

 private:
  std::unique_ptr<ParameterSource> source_;
};

}  // namespace

void round_stochastically(std::string_view tensor, int64_t first_element,
                          std::span<std::byte> values) {
  constexpr uint32_t dropped_bits = 0xFFFFU;
  const uint64_t seed = hash_name(tensor);
  int64_t place = first_element;
  for (size_t offset = 0; offset < values.size(); offset += sizeof(uint32_t), ++place) {
    uint32_t bits = 0;
    std::memcpy(&bits, &values[offset], sizeof(bits));
    const uint32_t dither = static_cast<uint32_t>(random_bits(seed, place)) & dropped_bits;
    bits = (bits + dither) & ~dropped_bits;
    std::memcpy(&values[offset], &bits, sizeof(bits));
  }
}

bool needs_stochastic_rounding(const std::filesystem::path& model_folder) {
  return read_text_config(model_folder).is_set(stochastic_rounding_key);
}

std::unique_ptr<ParameterSource> rounded_stochastically(std::unique_ptr<ParameterSource> source) {
  return std::make_unique<RoundedParameters>(std::move(source));
}

}  // namespace shardlm
