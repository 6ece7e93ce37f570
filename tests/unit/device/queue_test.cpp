// A device's memory, and a queue's copies, order and replay.
#include <gmock/gmock.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/error.h"
#include "unit/device/drivers.h"
#include "unit/device/reference.h"
#include "unit/device/suite.h"

namespace shardlm::test {
namespace {

// Needs more scratch memory than the replayed kernels do.
void run_larger_kernels(Rig& rig, int64_t size, WeightFormat format, Random& random) {
  const LinearShape linear{.tokens = size, .matrix = {32, size, format}, .norm = NormKind::rms};
  solve(rig, random_problem(linear, random), random);
  const AttentionShape attention{.query_heads = 4,
                                 .group_size = 4,
                                 .head_dim = 32,
                                 .dtype = activation_dtype(format),
                                 .output_dtype = activation_dtype(format)};
  solve(rig, random_problem(attention, {{size, size + 9}}, random), Chunking::whole, random);
}

TEST_P(Kernels, DeviceDescribesItselfAndItsMemory) {
  const Device& device = rig().device();
  EXPECT_FALSE(device.description().empty());
  EXPECT_EQ(device.memory_id(), GetParam().open(1)->memory_id());
  EXPECT_GT(device.memory_budget().available_bytes, 0);
  EXPECT_FALSE(device.memory_budget().limited_by.empty());
}

TEST_P(Kernels, NewMemoryIsAlignedAndZeroEvenWhenReused) {
  for (const MemoryUse use : {MemoryUse::dense, MemoryUse::sparse, MemoryUse::dense}) {
    for (const int64_t words : {int64_t{1}, int64_t{1000}, sized(600000, 5000)}) {
      const Buffer buffer = rig().device().allocate(4 * words, use);
      EXPECT_EQ(reinterpret_cast<uintptr_t>(buffer.get()) % 256, 0U);
      std::vector<int32_t> words_read(words, -1);
      const Tensor memory = Tensor::dense(buffer.get(), DType::i32, 1, words);
      const Tensor host = Tensor::dense(words_read.data(), DType::i32, 1, words);
      rig().queue().download(memory, host);
      rig().queue().sync();
      EXPECT_EQ(std::ranges::count(words_read, 0), words);

      std::ranges::fill(words_read, -1);
      rig().queue().upload(host, memory);
      rig().queue().sync();
    }
  }
}

TEST_P(Kernels, CopiesHonourTheStridesOfBothSides) {
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16, DType::i32}) {
    with_seeds(8, [&](Random& random) {
      const int64_t rows = random.pick({0, 1, 2, 33});
      const int64_t columns = random.pick({0, 1, 7, 64, 301});
      const int64_t stride = columns + random.pick({0, 1, 8});
      SCOPED_TRACE(testing::Message() << rows << " x " << columns << " of " << name_of(dtype)
                                      << ", host stride " << stride);
      std::vector<std::byte> sent(rows * stride * size_of(dtype), std::byte{0x55});
      std::vector<std::byte> received = sent;
      const Tensor source{sent.data(), dtype, rows, columns, stride};
      const Values values = rounded(random.values(rows, columns, 1000), dtype);
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t column = 0; column < columns; ++column) {
          encode(values[row][column], dtype, source.row(row) + (column * size_of(dtype)));
        }
      }
      const Tensor target = rig().output(rows, columns, dtype, any_layout(random));
      rig().queue().upload(source, target);
      rig().queue().download(target, {received.data(), dtype, rows, columns, stride});
      EXPECT_TRUE(same_bits(rig().read(target), values));
      EXPECT_TRUE(received == sent);
    });
  }
}

TEST_P(Kernels, WorkRunsInOrderWithoutASyncBetween) {
  constexpr int64_t rounds = 20;
  const SelectRows kernel{.input = rig().output(1, 1, DType::f32, Layout::dense),
                          .indices = rig().input(row_of({0}), DType::i32, Layout::dense),
                          .output = rig().output(1, 1, DType::f32, Layout::dense)};
  std::vector<float> received(rounds, -1);
  for (int64_t round = 0; round < rounds; ++round) {
    rig().write(kernel.input, row_of({round}));
    rig().queue().run(kernel);
    rig().queue().download(kernel.output, Tensor::dense(&received[round], DType::f32, 1, 1));
  }
  rig().queue().sync();
  for (int64_t round = 0; round < rounds; ++round) {
    EXPECT_EQ(received[round], static_cast<float>(round));
  }
}

TEST_P(Kernels, ReplayReadsNewContentsEvenAfterScratchHasGrown) {
  for (const WeightFormat format : {WeightFormat::f32, WeightFormat::bf16}) {
    // A new queue, with no scratch and no keys.
    use_threads(1);
    with_seed([&](Random& random) {
      std::vector<LinearProblem> problems;
      std::vector<Linear> kernels;
      for (const int64_t tokens : {1, 4, 20}) {
        // Accumulating shows work that was done twice.
        const LinearShape shape{.tokens = tokens,
                                .matrix = {24, 40, format},
                                .norm = NormKind::rms,
                                .accumulate = true};
        problems.push_back(random_problem(shape, random));
        kernels.push_back(upload(rig(), problems.back(), random));
      }
      for (int round = 0; round < 7; ++round) {
        if (round == 4) run_larger_kernels(rig(), sized(300, 70), format, random);
        for (int64_t key = 0; key < std::ssize(kernels); ++key) {
          LinearProblem& problem = problems[key];
          problem.input = random.values(problem.input.rows, problem.input.columns);
          rig().write(kernels[key].input, problem.input);
          rig().queue().replay(key, [&] { rig().queue().run(kernels[key]); });
          const Values output = rig().read(kernels[key].output);
          ASSERT_TRUE(within_any(output, reference(problem)))
              << "round " << round << ", " << problem.shape;
          problem.previous = output;
        }
      }
    });
  }
}

TEST_P(Kernels, ReplayedAttentionFollowsGrowingAndChangingSequences) {
  for (const WeightFormat format : {WeightFormat::f32, WeightFormat::bf16}) {
    use_threads(1);
    with_seed([&](Random& random) {
      AttentionShape shape = random_attention_shape(2, 32, activation_dtype(format), random);
      shape.window = 0;
      const int64_t far = sized(900, 200);
      const AttentionProblem problem =
          random_problem(shape, {{0, 4}, {60, 68}, {far, far + 4}}, random);
      SCOPED_TRACE(problem);
      AttentionDriver driver(rig(), problem, random);
      for (int round = 0; round < 8; ++round) {
        if (round == 6) run_larger_kernels(rig(), sized(300, 70), format, random);
        // Halfway, a far longer sequence takes the place of the first.
        const int64_t early = round < 4 ? 1 : 0;
        driver.step({early, 1, 1 - early}, 7);
      }
      EXPECT_TRUE(within(driver.output(), reference(problem)));
    });
  }
}

TEST_P(Kernels, ADeviceRefusesByNameAKernelThatItLacks) {
  const auto run = [&] { rig().queue().run(TransposeWeights{}); };
  if (rig().device().is_host()) {
    EXPECT_NO_THROW(run());
  } else {
    EXPECT_THAT(run, testing::ThrowsMessage<InputError>(testing::HasSubstr("transpose weights")));
  }
}

}  // namespace
}  // namespace shardlm::test
