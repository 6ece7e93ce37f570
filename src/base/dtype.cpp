#include "base/dtype.h"

#include <array>
#include <cstring>

#include "base/error.h"

namespace shardlm {

std::string_view name_of(DType dtype) {
  constexpr std::array<std::string_view, 7> names{"f32", "f16", "bf16", "i32", "i8", "f64", "i64"};
  return names.at(static_cast<size_t>(dtype));
}

float float_from_f16(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000U} << 16;
  const uint32_t magnitude = uint32_t{bits & 0x7FFFU} << 13;
  const bool is_finite = (bits & 0x7C00U) != 0x7C00U;
  // Multiplying moves the exponent to f32's bias, and normalizes subnormals on the way.
  const uint32_t widened = is_finite
                               ? std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) * 0x1p112F)
                               : magnitude | 0x7F800000U;
  return std::bit_cast<float>(sign | widened);
}

uint16_t f16_from_float(float value) {
  return std::bit_cast<uint16_t>(static_cast<_Float16>(value));
}

void widen(DType dtype, const std::byte* source, std::span<float> target) {
  invariant(dtype <= DType::bf16, "only floating-point elements of up to 32 bits are widened");
  if (target.empty()) return;
  if (dtype == DType::f32) {
    std::memcpy(target.data(), source, target.size_bytes());
    return;
  }
  for (size_t index = 0; index < target.size(); ++index) {
    uint16_t bits = 0;
    std::memcpy(&bits, source + (index * sizeof(bits)), sizeof(bits));
    target[index] = dtype == DType::bf16 ? float_from_bf16(bits) : float_from_f16(bits);
  }
}

}  // namespace shardlm
