// Element types, and conversions between them one value at a time.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace shardlm {

enum class DType { f32, f16, bf16, i32, i8, f64, i64 };

constexpr int64_t size_of(DType dtype) {
  if (dtype == DType::i8) return 1;
  if (dtype == DType::f64 || dtype == DType::i64) return 8;
  return dtype == DType::f16 || dtype == DType::bf16 ? 2 : 4;
}

std::string_view name_of(DType dtype);

// Rounds to nearest, ties to even.
constexpr uint16_t bf16_from_float(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  const uint32_t rounded = is_nan ? bits | 0x00400000U : bits + 0x7FFFU + ((bits >> 16) & 1U);
  return static_cast<uint16_t>(rounded >> 16);
}

constexpr float float_from_bf16(uint16_t bits) {
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

float float_from_f16(uint16_t bits);
uint16_t f16_from_float(float value);

// Reads `target.size()` floating-point elements, which need not be aligned.
void widen(DType dtype, const std::byte* source, std::span<float> target);

}  // namespace shardlm
