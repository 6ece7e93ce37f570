// Attention against its reference, always over shuffled pages that hold stale data.
#include <utility>
#include <vector>

#include "base/error.h"
#include "unit/device/drivers.h"
#include "unit/device/reference.h"
#include "unit/device/suite.h"

namespace shardlm::test {
namespace {

constexpr auto cache_dtypes = {DType::f32, DType::bf16};

void check(Rig& rig, const AttentionShape& shape, const std::vector<Range>& sequences,
           Chunking chunking, Random& random) {
  const AttentionProblem problem = random_problem(shape, sequences, random);
  SCOPED_TRACE(problem);
  EXPECT_TRUE(within(solve(rig, problem, chunking, random), reference(problem)));
}

// Devices may treat steps of single tokens apart from those with longer runs.
void check_both_kinds_of_step(Rig& rig, const AttentionShape& shape, Random& random) {
  check(rig, shape, {{0, random.between(2, 20)}, {55, 70}}, Chunking::whole, random);
  check(rig, shape, {{page_tokens - 1, page_tokens + 2}}, Chunking::token_by_token, random);
}

TEST_P(Kernels, AttentionIsRightForEachHeadSize) {
  for (const DType dtype : cache_dtypes) {
    for (const int64_t head_dim : {8, 12, 32, 64, 80, 128, 256}) {
      with_seed([&](Random& random) {
        const AttentionShape shape = random_attention_shape(sized(2, 1), head_dim, dtype, random);
        check_both_kinds_of_step(rig(), shape, random);
      });
    }
  }
}

TEST_P(Kernels, AttentionIsRightForTheWidestHeadsInAWindow) {
  for (const DType dtype : cache_dtypes) {
    with_seed([&](Random& random) {
      AttentionShape shape = random_attention_shape(sized(2, 1), widest_head(), dtype, random);
      shape.window = 9;
      check_both_kinds_of_step(rig(), shape, random);
    });
  }
}

TEST_P(HostKernels, AttentionIsRightWithSinksOfAnySize) {
  with_seeds_twice(8, [&](Random& random) {
    const AttentionShape shape = random_attention_shape(5, 24, random.pick(cache_dtypes), random);
    AttentionProblem problem = random_problem(shape, {{0, 9}, {298, 302}}, random);
    problem.sinks = random.values(1, shape.query_heads, random.pick({1.0, 6.0}));
    problem.sinks[0][0] = -200;
    SCOPED_TRACE(problem);
    const Chunking chunking = random.pick({Chunking::whole, Chunking::token_by_token});
    EXPECT_TRUE(within(solve(rig(), problem, chunking, random), reference(problem)));
  });
}

TEST_P(Kernels, AttentionIsRightForWholeAndPartialGroups) {
  for (const int64_t group_size : {1, 2, 3, 4, 5, 6, 7, 8, 16}) {
    for (const bool partial : {false, true}) {
      with_seed([&](Random& random) {
        if (small_cases_only() && random.between(0, 3) != 0) return;
        const int64_t head_dim = random.pick<int64_t>({8, 12, sized(64, 16)});
        AttentionShape shape =
            random_attention_shape(2 * group_size, head_dim, random.pick(cache_dtypes), random);
        shape.group_size = group_size;
        // As many heads from inside a group on make a partial, a whole and a partial group.
        shape.group_offset = partial && group_size > 1 ? random.between(1, group_size - 1) : 0;
        check_both_kinds_of_step(rig(), shape, random);
      });
    }
  }
}

TEST_P(Kernels, AttentionIsRightForAFewHeadsInsideOneGroup) {
  with_seeds(4, [&](Random& random) {
    AttentionShape shape = random_attention_shape(3, 32, random.pick(cache_dtypes), random);
    shape.group_size = 8;
    shape.group_offset = random.between(1, 4);
    check_both_kinds_of_step(rig(), shape, random);
  });
}

TEST_P(Kernels, AttentionIsRightOverStepsOfMixedRuns) {
  with_seeds(6, [&](Random& random) {
    const int64_t head_dim = random.pick<int64_t>({8, 12, sized(32, 8)});
    const AttentionShape shape =
        random_attention_shape(sized(3, 2), head_dim, random.pick(cache_dtypes), random);
    const std::vector<Range> sequences{
        {0, random.between(65, sized(220, 80))}, {0, 1}, {0, random.between(2, 64)}, {120, 135}};
    check(rig(), shape, sequences, Chunking::mixed, random);
  });
}

TEST_P(Kernels, AttentionIsRightForALongRunBesideSingleTokens) {
  for (const DType dtype : cache_dtypes) {
    with_seed([&](Random& random) {
      AttentionShape shape = random_attention_shape(2, sized(64, 8), dtype, random);
      shape.window = 0;
      check(rig(), shape, {{70, 71}, {5, 5 + sized(200, 70)}, {0, 1}}, Chunking::whole, random);
    });
  }
}

// A GPU takes larger tiles once there are enough of them to fill it.
TEST_P(Kernels, AttentionIsRightForALongRunOfManyHeads) {
  for (const auto& [head_dim, window] : {std::pair{12, 50}, std::pair{72, 0}}) {
    with_seed([&](Random& random) {
      const int64_t heads = GetParam().needs_gpu ? 160 : 3;
      AttentionShape shape = random_attention_shape(heads, head_dim, DType::bf16, random);
      shape.window = window;
      check(rig(), shape, {{9, 130}, {0, 20}}, Chunking::whole, random);
    });
  }
}

// From 128 tokens on, Hopper has a kernel of its own, whose keys go round three buffers.
TEST_P(Kernels, AttentionIsRightForLongRunsInLongContexts) {
  for (const auto& [head_dim, window] :
       {std::pair{12, 0}, std::pair{64, 200}, std::pair{72, 70}, std::pair{128, 0}, {256, 300}}) {
    with_seed([&](Random& random) {
      if (small_cases_only() && head_dim > 72) return;
      AttentionShape shape = random_attention_shape(sized(2, 1), head_dim, DType::bf16, random);
      shape.window = window;
      shape.sharpness = random.pick({0.25, 4.0});
      const int64_t first = random.between(270, sized(700, 330));
      check(rig(), shape, {{first, first + random.between(128, sized(300, 140))}, {0, 3}},
            Chunking::whole, random);
    });
  }
}

TEST_P(Kernels, AttentionIsRightInLongContexts) {
  for (const DType dtype : cache_dtypes) {
    for (const int64_t window : {int64_t{0}, sized(700, 150)}) {
      with_seed([&](Random& random) {
        const int64_t head_dim = sized(window == 0 ? 128 : 64, 16);
        AttentionShape shape = random_attention_shape(2, head_dim, dtype, random);
        shape.group_size = 2;
        shape.group_offset = 0;
        shape.window = window;
        // Even attention, so that every key counts.
        shape.sharpness = 0.25;
        const int64_t context = sized(window == 0 ? 2048 : 1024, 320);
        const AttentionProblem problem =
            random_problem(shape, {{context - 2, context + 7}, {3, 12}}, random);
        SCOPED_TRACE(problem);
        AttentionDriver driver(rig(), problem, random);
        driver.step({1, 0});
        driver.step({1, 1});
        driver.step({1, 1});
        driver.step({6, 7});
        EXPECT_TRUE(within(driver.output(), reference(problem)));
      });
    }
  }
}

TEST_P(Kernels, AttentionIsRightInShortStepsOfSeveralRuns) {
  with_seeds(8, [&](Random& random) {
    const int64_t head_dim = random.pick<int64_t>({12, sized(128, 16)});
    const AttentionShape shape = random_attention_shape(sized(6, 2), head_dim, DType::bf16, random);
    const AttentionProblem problem = random_problem(shape, {{0, 5}, {121, 135}, {63, 66}}, random);
    SCOPED_TRACE(problem);
    AttentionDriver driver(rig(), problem, random);
    driver.step({4, 10, 2});
    driver.step({1, 4, 1});
    EXPECT_TRUE(within(driver.output(), reference(problem)));
  });
}

TEST_P(Kernels, AttentionSeesExactlyItsWindow) {
  for (const int64_t window : {1, 2, 17, 63, 64, 65, 128, 150, 1000}) {
    with_seed([&](Random& random) {
      AttentionShape shape =
          random_attention_shape(sized(2, 1), sized(32, 8), random.pick(cache_dtypes), random);
      shape.window = window;
      shape.sharpness = 0.25;
      check(rig(), shape, {{0, 20}, {sized(120, 180), 200}}, Chunking::whole, random);
      check(rig(), shape, {{190, 194}}, Chunking::token_by_token, random);
    });
  }
}

TEST_P(Kernels, AttentionIsRightForEachNormAndRotation) {
  for (const int64_t pairs : {0, 1, 5, 8, 16}) {
    for (const int norms : {0, 1, 2, 3}) {
      with_seed([&](Random& random) {
        AttentionShape shape = random_attention_shape(2, 32, random.pick(cache_dtypes), random);
        shape.pairs = pairs;
        shape.query_norm = norms % 2 == 1 ? NormKind::rms : NormKind::none;
        shape.key_norm = norms / 2 == 1 ? NormKind::rms : NormKind::none;
        check(rig(), shape, {{0, sized(12, 4)}}, Chunking::mixed, random);
      });
    }
  }
}

TEST_P(Kernels, AttentionIsRightWhereExponentialsOfScoresOverflow) {
  for (const DType dtype : cache_dtypes) {
    with_seed([&](Random& random) {
      AttentionShape shape = random_attention_shape(2, 8, dtype, random);
      shape.sharpness = 100;
      check_both_kinds_of_step(rig(), shape, random);
    });
  }
}

TEST_P(Kernels, AttentionWithoutHeadsWritesNothing) {
  with_seeds(4, [&](Random& random) {
    AttentionShape shape = random_attention_shape(0, 32, random.pick(cache_dtypes), random);
    shape.layout = Layout::odd;
    check_both_kinds_of_step(rig(), shape, random);
  });
}

TEST_P(Kernels, AttentionWritesAnotherTypeThanTheCachesOrRefusesTo) {
  // With several, single tokens are taken by segments of keys.
  for (const int threads : {1, 3}) {
    use_threads(threads);
    for (const DType dtype : cache_dtypes) {
      with_seed([&](Random& random) {
        AttentionShape shape = random_attention_shape(2, 12, dtype, random);
        shape.output_dtype = dtype == DType::f32 ? DType::bf16 : DType::f32;
        if (rig().device().is_host()) {
          check_both_kinds_of_step(rig(), shape, random);
        } else {
          EXPECT_THROW(check_both_kinds_of_step(rig(), shape, random), InputError);
        }
      });
    }
  }
}

}  // namespace
}  // namespace shardlm::test
