#include "unit/device/table.h"

#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

namespace shardlm::test {
namespace {

template <class Element>
void store(Element value, std::byte* element) {
  std::memcpy(element, &value, sizeof(value));
}

template <class Element>
Element load(const std::byte* element) {
  Element value{};
  std::memcpy(&value, element, sizeof(value));
  return value;
}

// For values within f16's range.
uint16_t f16_from_float(float value) {
  const auto bits = std::bit_cast<uint32_t>(value * 0x1p-112F);
  return static_cast<uint16_t>(((bits >> 16) & 0x8000U) | ((bits >> 13) & 0x7FFFU));
}

double nearest_bf16(double value) {
  return float_from_bf16(bf16_from_float(static_cast<float>(value)));
}

}  // namespace

void encode(double value, DType dtype, std::byte* element) {
  switch (dtype) {
    case DType::f64:
      store(value, element);
      break;
    case DType::f32:
      store(static_cast<float>(value), element);
      break;
    case DType::f16:
      store(f16_from_float(static_cast<float>(value)), element);
      break;
    case DType::bf16:
      store(bf16_from_float(static_cast<float>(value)), element);
      break;
    case DType::i32:
      store(static_cast<int32_t>(value), element);
      break;
    case DType::i64:
      store(static_cast<int64_t>(value), element);
      break;
    case DType::i8:
      store(static_cast<int8_t>(value), element);
      break;
  }
}

double decode(const std::byte* element, DType dtype) {
  if (dtype == DType::f32) return load<float>(element);
  if (dtype == DType::f64) return load<double>(element);
  if (dtype == DType::i32) return load<int32_t>(element);
  if (dtype == DType::i8) return load<int8_t>(element);
  const auto bits = load<uint16_t>(element);
  return dtype == DType::bf16 ? float_from_bf16(bits) : float_from_f16(bits);
}

Values rounded(Values values, DType dtype) {
  std::vector<std::byte> element(size_of(dtype));
  for (double& value : values.cells) {
    encode(value, dtype, element.data());
    value = decode(element.data(), dtype);
  }
  return values;
}

Estimate rounded_to_bf16(Estimate estimate) {
  const double low = nearest_bf16(estimate.value - estimate.error);
  const double high = nearest_bf16(estimate.value + estimate.error);
  return {(low + high) / 2, (high - low) / 2};
}

Values row_of(const std::vector<int64_t>& integers) {
  Values row(1, std::ssize(integers));
  std::ranges::transform(integers, row.cells.begin(),
                         [](int64_t integer) { return static_cast<double>(integer); });
  return row;
}

int64_t Random::between(int64_t low, int64_t high) {
  return low + (static_cast<int64_t>(engine_()) % (high - low + 1));
}

double Random::real(double low, double high) {
  return low + ((high - low) * static_cast<double>(engine_()) * 0x1p-32);
}

Values Random::values(int64_t rows, int64_t columns, double scale) {
  Values result(rows, columns);
  for (double& value : result.cells) {
    constexpr uint32_t sign_and_fraction = 0x807FFFFFU;
    const uint32_t bits = static_cast<uint32_t>(engine_()) & sign_and_fraction;
    value = static_cast<float>(scale * std::bit_cast<float>(bits | std::bit_cast<uint32_t>(0.5F)));
  }
  return result;
}

std::vector<int64_t> Random::permutation(int64_t size) {
  std::vector<int64_t> order(size);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t index = 1; index < size; ++index) {
    std::swap(order[index], order[between(0, index)]);
  }
  return order;
}

std::vector<Range> Random::pieces(int64_t size, int64_t longest) {
  std::vector<Range> ranges;
  for (int64_t begin = 0; begin < size; begin = ranges.back().end) {
    ranges.push_back({begin, std::min(size, begin + between(1, longest))});
  }
  return ranges;
}

int64_t awkward_size(int64_t most, Random& random) {
  const int64_t multiple = random.pick({8, 16, 64}) * random.between(1, 3);
  const int64_t near_multiple = multiple + random.between(-1, 1);
  const auto size = random.pick<int64_t>(
      {1, random.between(2, most), near_multiple, near_multiple, near_multiple, multiple});
  return std::min(size, most);
}

}  // namespace shardlm::test
