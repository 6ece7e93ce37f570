// Attention over chosen groups, against the reference with the other positions left out.
#include <cmath>
#include <vector>

#include "unit/device/drivers.h"
#include "unit/device/reference.h"
#include "unit/device/suite.h"

namespace shardlm::test {
namespace {

// The sequences outgrow the budget, are far past it, pass from masks to copies, and stay within it.
AttentionProblem sparse_problem(AttentionShape shape, int64_t group_tokens, int64_t chosen,
                                Random& random) {
  shape.window = 0;
  shape.sharpness = 0.5;
  const int64_t edge = (chosen + 1) * group_tokens;
  const auto around = [](int64_t position, int64_t after) {
    return Range{std::max<int64_t>(0, position - 9), position + after};
  };
  const int64_t far = (3 * edge) + random.between(70, 200);
  AttentionProblem problem = random_problem(
      shape, {around(edge, 9), around(far, 0), around(3 * edge, 35), {0, 1}}, random);
  problem.group_tokens = group_tokens;
  for (Sequence& sequence : problem.sequences) {
    sequence.groups = random_groups(sequence.positions.end, group_tokens, chosen, random);
  }
  return problem;
}

AttentionProblem any_sparse_problem(DType dtype, int64_t group_tokens, Random& random) {
  const AttentionShape shape = random_attention_shape(
      random.between(1, 5), random.pick<int64_t>({8, 12, 40}), dtype, random);
  // The last takes two segments.
  const int64_t chosen = random.pick<int64_t>({1, 3, 64 / group_tokens, 320 / group_tokens});
  return sparse_problem(shape, group_tokens, chosen, random);
}

TEST_P(HostKernels, AttentionSeesOnlyTheChosenGroups) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const int64_t group_tokens : {1, 2, 4, 8, 64}) {
      with_seeds(2, [&](Random& random) {
        const AttentionProblem problem = any_sparse_problem(dtype, group_tokens, random);
        SCOPED_TRACE(problem);
        EXPECT_TRUE(within(solve(rig(), problem, Chunking::whole, random), reference(problem)));
      });
    }
  }
}

TEST_P(HostKernels, SparseAttentionIsRightForMoreHeadsThanABlockHas) {
  with_seed([&](Random& random) {
    const AttentionProblem problem =
        sparse_problem({.query_heads = 50, .group_size = 50, .head_dim = 8}, 4, 3, random);
    EXPECT_TRUE(within(solve(rig(), problem, Chunking::whole, random), reference(problem)));
  });
}

// Bytes have no reference as tight as the others', but their dense kernel is tested.
TEST_P(HostKernels, FarSparseAttentionHasTheBitsOfDenseAttentionToWhatItSees) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::i8}) {
    for (const int64_t group_tokens : {1, 2, 4, 32}) {
      with_seed([&](Random& random) {
        AttentionProblem problem = any_sparse_problem(DType::f32, group_tokens, random);
        problem.shape.dtype = dtype;
        Sequence whole = problem.sequences[1];
        const int64_t last = whole.positions.end - 1;
        whole.positions.begin = last;
        // A token stores its own key even if it does not see it, so here it must.
        whole.groups[last][whole.groups.columns - 2] =
            std::floor((static_cast<double>(last + 1) / static_cast<double>(group_tokens)) - 1);
        Sequence seen;
        for (int64_t position = 0; position <= last; ++position) {
          if (!is_chosen(whole.groups, last, group_tokens, last, position)) continue;
          seen.qkv.append_rows(whole.qkv.slice_rows({position, position + 1}));
          seen.rotation.append_rows(whole.rotation.slice_rows({position, position + 1}));
        }
        seen.positions = {seen.qkv.rows - 1, seen.qkv.rows};

        problem.sequences = {whole};
        SCOPED_TRACE(problem);
        const Values sparse = solve(rig(), problem, Chunking::whole, random);
        problem.sequences = {seen};
        EXPECT_TRUE(same_bits(sparse, solve(rig(), problem, Chunking::whole, random)));
      });
    }
  }
}

TEST_P(HostKernels, SparseAttentionHasTheSameBitsInAnyChunksAndThreads) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::i8}) {
    with_seeds(4, [&](Random& random) {
      AttentionProblem problem =
          any_sparse_problem(DType::f32, random.pick<int64_t>({2, 4, 16}), random);
      problem.shape.dtype = dtype;
      SCOPED_TRACE(problem);
      use_threads(1);
      const Values whole = solve(rig(), problem, Chunking::whole, random);
      use_threads(3);
      for (const Chunking chunking : {Chunking::mixed, Chunking::token_by_token}) {
        EXPECT_TRUE(same_bits(solve(rig(), problem, chunking, random), whole));
      }
    });
  }
}

}  // namespace
}  // namespace shardlm::test
