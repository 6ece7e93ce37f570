// Linear on an input that RoundInput has rounded, against Linear that rounds for itself.
#include <algorithm>

#include "device/quantization.h"
#include "unit/device/drivers.h"
#include "unit/device/suite.h"

namespace shardlm::test {
namespace {

TEST_P(HostKernels, AnInputThatIsRoundedInSharesGivesTheSameBits) {
  use_threads(2);
  with_seeds(18, [&](Random& random) {
    const int64_t tokens = random.pick({1, 3, 8, 40});
    const MatrixShape shape{50, random.between(1, 900), random.pick(quantized_formats)};
    const LinearProblem problem = random_problem(
        {.tokens = tokens, .matrix = shape, .input_dtype = any_narrow(random)}, random);
    SCOPED_TRACE(problem.shape);
    Values scales(1, shape.columns);
    std::ranges::generate(scales.cells, [&] { return random.real(0.5, 2); });
    Linear kernel = upload(rig(), problem, random);
    kernel.weights.column_scales = rig().input(scales, DType::f32, Layout::dense).row<float>(0);
    rig().queue().run(kernel);
    const Values whole = rig().read(kernel.output);

    const int64_t count = block_count(shape);
    const int64_t cut = random.between(0, count);
    const Tensor words =
        rig().output(tokens, count * rounded_block_words, DType::i32, any_layout(random));
    for (const Range blocks : {Range{0, cut}, Range{cut, count}}) {
      rig().queue().run(RoundInput{kernel.input, kernel.weights, blocks,
                                   words.slice_columns(blocks.scaled(rounded_block_words))});
    }
    kernel.input = words;
    kernel.output = rig().output(tokens, shape.outputs, DType::f32, Layout::dense);
    rig().queue().run(kernel);
    EXPECT_TRUE(same_bits(rig().read(kernel.output), whole));
  });
}

}  // namespace
}  // namespace shardlm::test
