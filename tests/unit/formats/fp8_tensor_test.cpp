#include "formats/weights/fp8_tensor.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "support/safetensors_bytes.h"
#include "support/temp_dir.h"

namespace shardlm {
namespace {

float plain_value(unsigned char bits) {
  const int exponent = (bits / 8) % 16;
  const auto fraction = static_cast<float>(bits % 8) / 8;
  const float size =
      exponent == 0 ? std::ldexp(fraction, -6) : std::ldexp(1 + fraction, exponent - 7);
  return bits >= 128 ? -size : size;
}

TEST(Fp8Tensor, AnyRowsOfAStackAreTheirValuesTimesTheirBlocksScales) {
  std::mt19937 random(1);
  const auto draw = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
  const TempDir folder;
  for (int trial = 0; trial < 50; ++trial) {
    // The first has more in a block than one read takes.
    const int64_t rows = draw(20);
    const int64_t columns = trial == 0 ? 70'000 : draw(40);
    const ScaleBlock block{trial == 0 ? rows : draw(9), draw(9)};
    const int64_t bands = divide_up(rows, block.rows);
    const int64_t width = divide_up(columns, block.columns);
    std::string values(2 * rows * columns, '\0');
    std::string exponents(2 * bands * width, '\0');
    for (char& value : values) {
      value = static_cast<char>((random() % 127) + (128 * (random() % 2)));
    }
    for (char& exponent : exponents) {
      exponent = static_cast<char>(100 + draw(50));
    }
    const TensorTable stored = open_safetensors(
        folder.write("a", safetensors_bytes({{"values", {"F8_E4M3", {2, rows, columns}, values}},
                                             {"scales", {"U8", {2, bands, width}, exponents}}})));
    const Fp8Tensor tensor{stored.at("values"), stored.at("scales"), block};
    ASSERT_EQ(tensor.expected_scales_shape(), tensor.scales.shape);

    const int64_t matrix = trial % 2;
    const int64_t first = trial == 0 ? 0 : draw(rows) - 1;
    std::vector<float> expected;
    for (int64_t row = first; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        const int64_t band = (matrix * bands) + (row / block.rows);
        const auto exponent =
            static_cast<unsigned char>(exponents[(band * width) + (column / block.columns)]);
        const char value = values[(((matrix * rows) + row) * columns) + column];
        expected.push_back(std::ldexp(plain_value(value), exponent - 127));
      }
    }
    std::vector<float> actual(expected.size());
    tensor.read_rows({(matrix * rows) + first, (matrix + 1) * rows},
                     std::as_writable_bytes(std::span(actual)));
    ASSERT_EQ(actual, expected) << "trial " << trial;
  }
}

}  // namespace
}  // namespace shardlm
