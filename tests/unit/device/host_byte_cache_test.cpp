// Attention over the 8-bit cache, against the reference for a cache that does not round.
#include <cmath>
#include <vector>

#include "unit/device/drivers.h"
#include "unit/device/reference.h"
#include "unit/device/suite.h"

namespace shardlm::test {
namespace {

AttentionProblem any_problem(int64_t head_dim, Random& random) {
  AttentionShape shape = random_attention_shape(random.between(1, 7), head_dim, DType::f32, random);
  shape.output_dtype = DType::f32;
  shape.sharpness = 1;
  return random_problem(shape, {{0, random.between(1, 70)}, {250, 262}}, random);
}

Values solve_in_bytes(Rig& rig, AttentionProblem problem, Chunking chunking, Random& random) {
  problem.shape.dtype = DType::i8;
  return solve(rig, problem, chunking, random);
}

// Of the worst token, as a share of its output's size.
double worst_error(const Values& actual, const Estimates& expected) {
  double worst = 0;
  for (int64_t row = 0; row < expected.rows; ++row) {
    double errors = 0;
    double squares = 0;
    for (int64_t column = 0; column < expected.columns; ++column) {
      errors += std::pow(actual[row][column] - expected[row][column].value, 2);
      squares += std::pow(expected[row][column].value, 2);
    }
    const double error = std::sqrt(errors / squares);
    worst = std::isnan(error) || error > worst ? error : worst;
  }
  return worst;
}

TEST_P(HostKernels, AttentionOverBytesIsRightToTheirRounding) {
  for (const int64_t head_dim : {8, 12, 32, 64, 80, 96, 128, 256}) {
    with_seed([&](Random& random) {
      const AttentionProblem problem = any_problem(head_dim, random);
      SCOPED_TRACE(problem);
      const Values output = solve_in_bytes(rig(), problem, Chunking::mixed, random);
      EXPECT_LT(worst_error(output, reference(problem)), 0.05);
    });
  }
}

TEST_P(HostKernels, AttentionOverBytesBearsAChannelOfKeysThatIsFarLarger) {
  with_seeds(3, [&](Random& random) {
    AttentionProblem problem = random_problem({.head_dim = 128}, {{100, 110}}, random);
    Values& qkv = problem.sequences.front().qkv;
    for (int64_t position = 0; position < qkv.rows; ++position) {
      qkv[position][problem.shape.key_column(0) + 5] = 60;
    }
    // Unmixed, the other channels would have steps of 0.47, and their errors of 0.14 would show.
    const Values output = solve_in_bytes(rig(), problem, Chunking::whole, random);
    EXPECT_LT(worst_error(output, reference(problem)), 0.03);
  });
}

TEST_P(HostKernels, AttentionOverBytesHasTheSameBitsInAnyChunksAndThreads) {
  with_seeds(8, [&](Random& random) {
    const AttentionProblem problem = any_problem(random.pick<int64_t>({12, 64, 80}), random);
    use_threads(1);
    const Values whole = solve_in_bytes(rig(), problem, Chunking::whole, random);
    use_threads(3);
    for (const Chunking chunking : {Chunking::mixed, Chunking::token_by_token}) {
      EXPECT_TRUE(same_bits(solve_in_bytes(rig(), problem, chunking, random), whole));
    }
  });
}

}  // namespace
}  // namespace shardlm::test
