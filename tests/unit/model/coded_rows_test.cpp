// The kernels of GGUF's quantized types against the plain decoders, which the Python tests hold to
// llama.cpp's.
#include "model/gguf/coded_rows.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <random>

#include "base/error.h"
#include "device/cpu/cpu_device.h"
#include "formats/gguf/blocks.h"

namespace shardlm {
namespace {

using gguf::Type;

std::vector<Type> quantized_types() {
  std::vector<Type> types;
  for (uint32_t number = 0; number < 64; ++number) {
    const gguf::TypeTraits* traits = gguf::find_type(number);
    if (traits != nullptr && !traits->element) types.push_back(traits->type);
  }
  return types;
}

// Any bytes that stand for values of a usual size. A saturated block has its codes all ones.
std::vector<std::byte> random_blocks(Type type, int64_t count, std::mt19937& random) {
  const gguf::TypeTraits& traits = traits_of(type);
  std::vector<std::byte> blocks(count * traits.block_bytes);
  std::vector<float> values(traits.block_columns);
  for (int64_t index = 0; index < count; ++index) {
    const std::span block =
        std::span(blocks).subspan(index * traits.block_bytes, traits.block_bytes);
    const bool is_saturated = random() % 8 == 0;
    const auto is_usual = [](float value) {
      return std::abs(value) < 1e4F && (value == 0 || std::abs(value) > 1e-9F);
    };
    do {
      for (std::byte& byte : block) {
        byte = static_cast<std::byte>(is_saturated && random() % 16 != 0 ? 255 : random());
      }
      dequantize(type, block.data(), values);
    } while (!std::ranges::all_of(values, is_usual));
  }
  return blocks;
}

class CodedMatrix {
 public:
  CodedMatrix(Type type, int64_t outputs, int64_t columns, Isa isa, uint32_t seed)
      : device_(open_cpu_device({.threads = 2, .isa = isa})),
        queue_(device_->create_queue()),
        matrix_{{outputs, columns, format_for(type)}},
        memory_(device_->allocate(matrix_.shape.bytes(), MemoryUse::dense)),
        values_(outputs * columns) {
    std::mt19937 random(seed);
    const auto blocks =
        random_blocks(type, outputs * columns / traits_of(type).block_columns, random);
    dequantize(type, blocks.data(), values_);
    matrix_.data = memory_.get();
    const int64_t stored_bytes = traits_of(type).row_bytes(columns);
    const int64_t coded_bytes = matrix_.shape.row_bytes();
    const auto read = [&](Range rows, std::span<std::byte> target) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        code_row(type, std::span(blocks).subspan(row * stored_bytes, stored_bytes),
                 target.subspan((row - rows.begin) * coded_bytes, coded_bytes));
      }
    };
    const auto cut = static_cast<int64_t>(random() % outputs);
    queue_->upload_coded_rows(read, {cut, outputs}, matrix_, cut);
    queue_->upload_coded_rows(read, {0, cut}, matrix_, 0);
  }

  const std::vector<float>& values() const { return values_; }

  std::vector<float> times(std::span<float> inputs) {
    const MatrixShape& shape = matrix_.shape;
    const int64_t tokens = std::ssize(inputs) / shape.columns;
    std::vector<float> sums(tokens * shape.outputs);
    queue_->run(Linear{.input = Tensor::dense(inputs.data(), DType::f32, tokens, shape.columns),
                       .weights = matrix_,
                       .output = Tensor::dense(sums.data(), DType::f32, tokens, shape.outputs)});
    return sums;
  }

  std::vector<float> looked_up() {
    const MatrixShape& shape = matrix_.shape;
    std::vector<int32_t> ids(shape.outputs);
    std::iota(ids.begin(), ids.end(), 0);
    std::vector<float> rows(values_.size());
    queue_->run(
        Embed{.table = matrix_,
              .ids = Tensor::dense(ids.data(), DType::i32, 1, shape.outputs),
              .output = Tensor::dense(rows.data(), DType::f32, shape.outputs, shape.columns)});
    return rows;
  }

 private:
  std::unique_ptr<Device> device_;
  std::unique_ptr<Queue> queue_;
  Matrix matrix_;
  Buffer memory_;
  std::vector<float> values_;
};

// Rounding to 8 bits leaves these as they are. The first token's are all at the limit.
std::vector<float> whole_inputs(int64_t tokens, int64_t columns) {
  std::mt19937 random(columns);
  std::vector<float> inputs(tokens * columns);
  for (int64_t index = 0; index < std::ssize(inputs); ++index) {
    const bool is_largest = index < columns || index % 32 == 5;
    const int level = is_largest ? 127 : static_cast<int>(random() % 255) - 127;
    inputs[index] =
        std::ldexp(static_cast<float>(level), static_cast<int>(index % columns / 256) - 7);
  }
  return inputs;
}

class CodedRows : public testing::TestWithParam<Type> {
 protected:
  // Blocks of 32 end in half a pair.
  static int64_t columns() { return traits_of(GetParam()).block_columns == 32 ? 352 : 512; }
};

TEST_P(CodedRows, AnEmbeddingHasTheFilesOwnValues) {
  for (const Isa isa : supported_isas()) {
    CodedMatrix matrix(GetParam(), 21, columns(), isa, 1);
    EXPECT_EQ(matrix.looked_up(), matrix.values()) << name_of(isa);
  }
}

TEST_P(CodedRows, AProductIsThatOfTheFilesOwnValues) {
  constexpr int64_t outputs = 37;
  constexpr int64_t tokens = 3;
  std::vector<float> inputs = whole_inputs(tokens, columns());
  for (const Isa isa : supported_isas()) {
    CodedMatrix matrix(GetParam(), outputs, columns(), isa, 2);
    const std::vector<float> sums = matrix.times(inputs);
    for (int64_t index = 0; index < tokens * outputs; ++index) {
      double sum = 0;
      double size = 0;
      for (int64_t column = 0; column < columns(); ++column) {
        const double term = double{inputs[(index / outputs * columns()) + column]} *
                            matrix.values()[(index % outputs * columns()) + column];
        sum += term;
        size += std::abs(term);
      }
      ASSERT_NEAR(sums[index], sum, 1e-5 * size) << name_of(isa) << ", " << index;
    }
  }
}

TEST_P(CodedRows, ATokensBitsDependOnTheArithmeticAlone) {
  constexpr int64_t outputs = 83;
  std::mt19937 random(3);
  std::vector<float> inputs(17 * columns());
  std::ranges::generate(inputs, [&] { return std::normal_distribution<float>()(random); });
  std::map<Arithmetic, std::vector<float>> expected;
  for (const Isa isa : supported_isas()) {
    CodedMatrix matrix(GetParam(), outputs, columns(), isa, 4);
    const std::vector<float>& all =
        expected.emplace(arithmetic_of(isa), matrix.times(inputs)).first->second;
    for (const int64_t tokens : {1, 2, 3, 4, 6, 7, 17}) {
      const std::vector<float> last = matrix.times(std::span(inputs).last(tokens * columns()));
      EXPECT_TRUE(std::ranges::equal(last, std::span(all).last(last.size())))
          << name_of(isa) << ", " << tokens;
    }
  }
}

TEST_P(CodedRows, AnInputThatIsNotFiniteSpoilsItsOwnToken) {
  CodedMatrix matrix(GetParam(), 5, columns(), supported_isas().back(), 5);
  for (const float odd : {NAN, INFINITY}) {
    std::vector<float> inputs = whole_inputs(2, columns());
    inputs.back() = odd;
    const std::vector<float> sums = matrix.times(inputs);
    EXPECT_TRUE(std::isfinite(sums.front()));
    EXPECT_FALSE(std::isfinite(sums.back()));
  }
}

INSTANTIATE_TEST_SUITE_P(, CodedRows, testing::ValuesIn(quantized_types()),
                         [](const auto& each) { return std::string(traits_of(each.param).name); });

TEST(CodedUpload, AFailedReadReachesTheCaller) {
  const auto device = open_cpu_device({.threads = 2});
  const MatrixShape shape{4096, 256, WeightFormat::q4_k};
  const Buffer memory = device->allocate(shape.bytes(), MemoryUse::dense);
  const auto read = [](Range rows, std::span<std::byte> target) {
    if (rows.end == 4096) throw InputError("truncated");
    std::ranges::fill(target, std::byte{0});
  };
  EXPECT_THROW(device->create_queue()->upload_coded_rows(read, {0, 4096}, {shape, memory.get()}, 0),
               InputError);
}

}  // namespace
}  // namespace shardlm
