// SelfAttention and its gradient against their references.
#include <cmath>
#include <vector>

#include "unit/device/suite.h"
#include "unit/device/training_reference.h"

namespace shardlm::test {
namespace {

struct Shape {
  std::vector<int64_t> lengths;
  int64_t kv_heads = 1;
  int64_t group_size = 1;
  int64_t head_dim = 0;
  int64_t window = 0;
  DType dtype = DType::f32;
  bool aligned = false;
  bool has_sinks = false;
  // With no groups to choose, it is dense.
  int64_t group_tokens = 1;
  int64_t chosen_groups = 0;
};

SelfAttentionProblem random_problem(const Shape& shape, Random& random) {
  std::vector<int64_t> bounds{0};
  Values groups;
  for (const int64_t length : shape.lengths) {
    bounds.push_back(bounds.back() + length);
    if (shape.chosen_groups == 0) continue;
    groups.append_rows(random_groups(length, shape.group_tokens, shape.chosen_groups, random));
  }
  const auto heads = [&](int64_t count) {
    return rounded(random.values(bounds.back(), count * shape.head_dim), shape.dtype);
  };
  // Sharper weights make a single wrong key stand out.
  const double sharpness = random.pick({1.0, 5.0, 40.0});
  return {.dtype = shape.dtype,
          .head_dim = shape.head_dim,
          .scale = static_cast<float>(sharpness / std::sqrt(static_cast<double>(shape.head_dim))),
          .window = shape.window,
          .bounds = bounds,
          .queries = heads(shape.kv_heads * shape.group_size),
          .keys = heads(shape.kv_heads),
          .values = heads(shape.kv_heads),
          .sinks = shape.has_sinks ? rounded(random.values(1, shape.kv_heads * shape.group_size, 4),
                                             shape.dtype)
                                   : Values(),
          .group_tokens = shape.group_tokens,
          .groups = groups};
}

void check(Rig& rig, const Shape& shape, Random& random) {
  SCOPED_TRACE(testing::Message() << "lengths " << testing::PrintToString(shape.lengths) << ", "
                                  << shape.kv_heads << " x " << shape.group_size << " heads of "
                                  << shape.head_dim << ", window " << shape.window << ", "
                                  << name_of(shape.dtype));
  const SelfAttentionProblem problem = random_problem(shape, random);
  const DType dtype = shape.dtype;
  const int64_t tokens = problem.bounds.back();
  const auto layout = [&] { return shape.aligned ? Layout::padded : any_layout(random); };
  const auto like = [&](const Values& values) {
    return rig.output(tokens, values.columns, dtype, layout());
  };
  const SelfAttention forward{
      .queries = rig.input(problem.queries, dtype, layout()),
      .keys = rig.input(problem.keys, dtype, layout()),
      .values = rig.input(problem.values, dtype, layout()),
      .head_dim = shape.head_dim,
      .scale = problem.scale,
      .window = shape.window,
      .bounds = rig.input(row_of(problem.bounds), DType::i32, Layout::dense),
      .longest_sequence = tokens > 0 ? std::ranges::max(shape.lengths) : 0,
      .output = like(problem.queries),
      .log_sums = rig.output(shape.kv_heads * shape.group_size, tokens, DType::f32, Layout::dense),
      .sinks = rig.input(problem.sinks, dtype, Layout::dense),
      .sparsity = {shape.group_tokens, rig.input(problem.groups, DType::i32, Layout::padded)}};
  const Values gradient = rounded(random.values(tokens, problem.queries.columns), dtype);
  const SelfAttentionGradient backward{
      forward,
      rig.input(gradient, dtype, layout()),
      like(problem.queries),
      like(problem.keys),
      like(problem.values),
      shape.has_sinks ? rig.output(tokens, problem.sinks.columns, DType::f32, layout()) : Tensor{}};
  rig.queue().run(forward);
  rig.queue().run(backward);

  const Values output = rig.read(forward.output);
  const Attended expected = attended(problem);
  ASSERT_TRUE(within(output, rounded_to(dtype, expected.output)));
  ASSERT_TRUE(within(rig.read(forward.log_sums), expected.log_sums));
  const AttentionGradients gradients = attention_gradients(problem, output, gradient);
  EXPECT_TRUE(within(rig.read(backward.query_gradient), rounded_to(dtype, gradients.queries)));
  EXPECT_TRUE(within(rig.read(backward.key_gradient), rounded_to(dtype, gradients.keys)));
  EXPECT_TRUE(within(rig.read(backward.value_gradient), rounded_to(dtype, gradients.values)));
  if (shape.has_sinks) {
    EXPECT_TRUE(within(rig.read(backward.sink_gradients), gradients.sinks));
  }
}

TEST_P(HostKernels, SelfAttentionAndItsGradientAreRightWithSinks) {
  with_seeds_twice(4, [&](Random& random) {
    check(rig(),
          {.lengths = {3, sized(270, 30)},
           .kv_heads = 2,
           .group_size = 2,
           .head_dim = 8,
           .window = random.pick<int64_t>({0, 20}),
           .dtype = any_narrow(random),
           .has_sinks = true},
          random);
  });
}

TEST_P(Kernels, SelfAttentionAndItsGradientAreRightForRaggedSequences) {
  with_seeds(32, [&](Random& random) {
    Shape shape{.lengths = std::vector<int64_t>(random.between(1, 3)),
                .kv_heads = random.between(1, 2),
                .group_size = random.between(1, sized(3, 2)),
                .head_dim = random.pick({1, 7, 16, 24, 32, 64}),
                .window = random.pick<int64_t>({0, 0, 1, random.between(2, 50)}),
                .dtype = any_narrow(random)};
    std::ranges::generate(shape.lengths, [&] { return awkward_size(sized(70, 20), random); });
    check(rig(), shape, random);
  });
}

TEST_P(Kernels, SelfAttentionAndItsGradientAreRightForTheWidestHeadsInAWindow) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    with_seed([&](Random& random) {
      check(rig(), {{sized(131, 12), 2}, 1, 2, widest_head(), sized(70, 5), dtype}, random);
    });
  }
}

TEST_P(Kernels, SelfAttentionAndItsGradientAreRightForWideHeads) {
  for (const int64_t head_dim : {80, 96, 128, 255, 256}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      with_seed([&](Random& random) {
        check(rig(), {{sized(head_dim == 256 ? 131 : 37, 9), 2}, 1, 2, head_dim, 0, dtype}, random);
      });
    }
  }
}

TEST_P(Kernels, SelfAttentionAndItsGradientAreRightForLongSequencesOnAnyThreads) {
  const std::vector<int64_t> windows{0, 40, 129, 130, 300};
  for (const int64_t window : small_cases_only() ? std::vector<int64_t>{0, 40} : windows) {
    with_seeds_twice(1, [&](Random& random) {
      const int64_t length = random.between(sized(515, 66), sized(560, 80));
      check(rig(), {{3, length, sized(129, 5)}, 1, sized(2, 1), 8, window, any_narrow(random)},
            random);
    });
  }
}

TEST_P(Kernels, SelfAttentionAndItsGradientAreRightForLargeAlignedHeads) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    with_seed([&](Random& random) {
      check(rig(), {{sized(320, 64), sized(128, 16)}, 1, 2, 64, 0, dtype, true}, random);
    });
  }
}

// A GPU takes these to its tensor cores, in blocks of up to 128 tokens.
TEST_P(Kernels, SelfAttentionAndItsGradientAreRightForRaggedAlignedHeads) {
  const std::vector<Shape> shapes{{{1, sized(301, 135), 17}, 1, 1, 8, 0},
                                  {{sized(290, 150)}, 1, 1, 64, 70},
                                  {{33, 2}, 2, 3, 40, 1},
                                  {{sized(200, 67), 5}, 1, 2, 128, 0},
                                  {{sized(140, 40)}, 2, 1, 80, 19}};
  for (Shape shape : shapes) {
    shape.dtype = DType::bf16;
    shape.aligned = true;
    with_seed([&](Random& random) { check(rig(), shape, random); });
  }
}

TEST_P(HostKernels, SelfAttentionAndItsGradientSeeOnlyTheChosenGroups) {
  for (const int64_t group_tokens : {1, 4, 64}) {
    with_seeds_twice(2, [&](Random& random) {
      check(rig(),
            {.lengths = {3, random.between(515, 560), 133},
             .group_size = 2,
             .head_dim = 8,
             .dtype = any_narrow(random),
             .group_tokens = group_tokens,
             .chosen_groups = random.pick<int64_t>({1, 3, 150 / group_tokens})},
            random);
    });
  }
}

TEST_P(Kernels, SelfAttentionWithoutTokensWritesNothing) {
  with_seed([&](Random& random) { check(rig(), {.head_dim = 16}, random); });
}

}  // namespace
}  // namespace shardlm::test
