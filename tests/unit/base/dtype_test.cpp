#include "base/dtype.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <limits>

namespace shardlm {
namespace {

// IEEE 754's definition of a half, by arithmetic.
float half_by_definition(int bits) {
  const int exponent = (bits >> 10) & 31;
  const auto fraction = static_cast<float>(bits & 1023);
  float magnitude = std::ldexp(1024 + fraction, exponent - 25);
  if (exponent == 0) magnitude = std::ldexp(fraction, -24);
  if (exponent == 31) magnitude = fraction == 0 ? INFINITY : NAN;
  return bits >= 0x8000 ? -magnitude : magnitude;
}

TEST(DTypeTest, EveryF16WidensExactly) {
  for (int bits = 0; bits <= 0xFFFF; ++bits) {
    const float expected = half_by_definition(bits);
    const float widened = float_from_f16(bits);
    ASSERT_TRUE(std::isnan(expected) ? std::isnan(widened) : widened == expected) << bits;
    ASSERT_EQ(std::signbit(widened), std::signbit(expected)) << bits;
  }
}

TEST(DTypeTest, Bf16RoundsToNearestAndTiesToEven) {
  constexpr int largest_finite = 0x7F7F;
  for (int low = 0; low < largest_finite; ++low) {
    const double below = float_from_bf16(low);
    const auto middle = static_cast<float>((below + float_from_bf16(low + 1)) / 2);
    ASSERT_EQ(bf16_from_float(std::nextafter(middle, 0.0F)), low);
    ASSERT_EQ(bf16_from_float(middle), low + (low % 2));
    ASSERT_EQ(bf16_from_float(-std::nextafter(middle, INFINITY)), 0x8000 + low + 1);
  }
}

TEST(DTypeTest, Bf16OverflowsToInfinityAndKeepsEveryNan) {
  EXPECT_EQ(float_from_bf16(bf16_from_float(std::numeric_limits<float>::max())), INFINITY);
  for (const uint32_t nan : {0x7F800001U, 0x7FFFFFFFU, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(float_from_bf16(bf16_from_float(std::bit_cast<float>(nan))))) << nan;
  }
}

TEST(DTypeTest, WidensUnalignedElements) {
  alignas(4) const std::array<uint8_t, 5> bytes{0xFF, 0x00, 0x00, 0x00, 0xC0};
  const std::byte* source = std::as_bytes(std::span(bytes)).data() + 1;
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    std::array<float, 2> values{9, 9};
    const std::span target = std::span(values).first(4 / size_of(dtype));
    widen(dtype, source, target);
    EXPECT_EQ(target.back(), -2.0F) << name_of(dtype);
  }
}

}  // namespace
}  // namespace shardlm
