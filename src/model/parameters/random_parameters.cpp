// Parameters for benchmarks. Each row is copied from a small pool of random values, starting at a
// place that depends only on the parameter's name and the row's index.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "model/gguf/coded_rows.h"
#include "model/parameters/parameter_source.h"
#include "model/parameters/random_bits.h"

namespace shardlm {
namespace {

// Small enough to stay in a core's cache.
constexpr size_t pool_elements = size_t{1} << 17;
constexpr size_t pool_blocks = size_t{1} << 14;
constexpr float deviation = 0.02F;

// The sum of four uniform values is close to normal, and needs no libm, whose results vary.
float standard_normal(uint64_t bits) {
  float sum = 0;
  for (int part = 0; part < 4; ++part) {
    sum += static_cast<float>((bits >> (16 * part)) & 0xFFFFU) * 0x1p-16F;
  }
  return (sum - 2) * std::sqrt(3.0F);
}

// Truncates, which is as good as rounding for random values. `value` is within f16's range.
uint16_t f16_from_float(float value) {
  const uint32_t sign = std::signbit(value) ? 0x8000U : 0U;
  return static_cast<uint16_t>(sign | (std::bit_cast<uint32_t>(std::abs(value) * 0x1p-112F) >> 13));
}

std::vector<std::byte> make_pool(DType dtype, float mean) {
  const auto element_bytes = static_cast<size_t>(size_of(dtype));
  std::vector<std::byte> pool(pool_elements * element_bytes);
  for (size_t index = 0; index < pool_elements; ++index) {
    const float value = mean + (deviation * standard_normal(random_bits(0, index)));
    std::byte* element = &pool[index * element_bytes];
    if (dtype == DType::f32) {
      std::memcpy(element, &value, sizeof(value));
    } else {
      const uint16_t bits = dtype == DType::bf16 ? bf16_from_float(value) : f16_from_float(value);
      std::memcpy(element, &bits, sizeof(bits));
    }
  }
  return pool;
}

// Random codes, at the scale that brings them nearest to `deviation`.
std::vector<std::byte> make_mxfp4_pool() {
  constexpr std::byte exponent{120};
  const auto block_bytes = static_cast<size_t>(traits_of(gguf::Type::mxfp4).block_bytes);
  std::vector<std::byte> pool(pool_blocks * block_bytes);
  for (size_t index = 0; index < pool.size(); ++index) {
    pool[index] =
        index % block_bytes == 0 ? exponent : static_cast<std::byte>(random_bits(0, index));
  }
  return pool;
}

// Fills `target` from `offset` on, starting over at the pool's end.
void copy_around(std::span<const std::byte> pool, size_t offset, std::span<std::byte> target) {
  while (!target.empty()) {
    const size_t count = std::min(target.size(), pool.size() - offset);
    std::memcpy(target.data(), &pool[offset], count);
    target = target.subspan(count);
    offset = 0;
  }
}

class RandomParameters final : public ParameterSource {
 public:
  explicit RandomParameters(DType dtype)
      : dtype_(dtype), near_zero_(make_pool(dtype, 0)), near_one_(make_pool(dtype, 1)) {}

  DType dtype(const Parameter& /*parameter*/) const override { return dtype_; }

  void read_rows(const Parameter& parameter, Range rows,
                 std::span<std::byte> target) const override {
    const auto element_bytes = static_cast<size_t>(size_of(dtype_));
    const size_t row_bytes = static_cast<size_t>(parameter.columns) * element_bytes;
    invariant(target.size() == static_cast<size_t>(rows.size()) * row_bytes,
              "the target fits the rows");

    const bool is_norm_weight =
        parameter.is_gain ||
        (parameter.is_vector && parameter.name.ends_with("weight") && parameter.offset == 0);
    const std::vector<std::byte>& pool = is_norm_weight ? near_one_ : near_zero_;
    const uint64_t seed = hash_name(parameter.name);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const uint64_t bits = random_bits(seed, static_cast<uint64_t>(parameter.first_row + row));
      copy_around(pool, (bits % pool_elements) * element_bytes, target.first(row_bytes));
      target = target.subspan(row_bytes);
    }
  }

  void read_coded_rows(const Parameter& parameter, Range rows,
                       std::span<std::byte> target) const override {
    invariant(parameter.format == WeightFormat::mxfp4, "a config names no other coded format");
    const gguf::TypeTraits& traits = traits_of(gguf::Type::mxfp4);
    const int64_t row_bytes = MatrixShape{1, parameter.columns, WeightFormat::mxfp4}.row_bytes();
    const uint64_t seed = hash_name(parameter.name);
    std::vector<std::byte> blocks(traits.row_bytes(parameter.columns));
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const uint64_t bits = random_bits(seed, static_cast<uint64_t>(row));
      copy_around(mxfp4_, (bits % pool_blocks) * traits.block_bytes, blocks);
      code_row(traits.type, blocks, target.subspan((row - rows.begin) * row_bytes, row_bytes));
    }
  }

 private:
  DType dtype_;
  std::vector<std::byte> near_zero_;
  std::vector<std::byte> near_one_;
  std::vector<std::byte> mxfp4_ = make_mxfp4_pool();
};

}  // namespace

std::unique_ptr<ParameterSource> random_parameters(DType dtype) {
  invariant(dtype != DType::i32, "parameters are floating-point");
  return std::make_unique<RandomParameters>(dtype);
}

}  // namespace shardlm
