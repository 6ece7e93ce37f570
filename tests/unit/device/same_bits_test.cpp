// Results that must agree bit for bit: from run to run on every device, and on the host however
// the work is cut.
#include <vector>

#include "device/cpu/cpu_device.h"
#include "unit/device/drivers.h"
#include "unit/device/suite.h"

namespace shardlm::test {
namespace {

constexpr const char* host_only = "only host devices promise this";

LinearProblem some_linear(int64_t tokens, int64_t most, Random& random) {
  const int64_t outputs = random.between(most / 8, most / 3);
  const int64_t columns = random.between(most / 8, most);
  const WeightFormat format = random.pick({WeightFormat::f32, WeightFormat::bf16});
  return random_problem(random_linear_shape(tokens, outputs, columns, format, random), random);
}

// The part of the problem that yields these tokens and outputs, laid out anew.
LinearProblem cut(const LinearProblem& whole, Range tokens, Range outputs, Random& random) {
  LinearProblem part{.shape = whole.shape, .norm = whole.norm};
  part.shape.tokens = tokens.size();
  part.shape.matrix.outputs = outputs.size();
  part.shape.input_layout = any_layout(random);
  part.shape.output_layout = any_layout(random);
  part.input = whole.input.slice_rows(tokens);
  if (whole.shape.accumulate) part.previous = whole.previous.slice(tokens, outputs);
  if (whole.shape.bias) part.bias = Values(1, part.shape.matrix.rows());
  for (int64_t half = 0; half < (whole.shape.matrix.gated ? 2 : 1); ++half) {
    const int64_t first_row = half * whole.shape.matrix.outputs;
    const Range rows{first_row + outputs.begin, first_row + outputs.end};
    part.weights.append_rows(whole.weights.slice_rows(rows));
    if (whole.shape.bias) part.bias.paste(whole.bias.slice_columns(rows), 0, half * rows.size());
  }
  return part;
}

AttentionProblem some_attention(int64_t context, Random& random) {
  const int64_t heads = random.between(3, 6);
  const int64_t head_dim = random.pick({12, 32, 40});
  const DType dtype = random.pick({DType::f32, DType::bf16});
  const AttentionShape shape = random_attention_shape(heads, head_dim, dtype, random);
  return random_problem(shape, {{context - 30, context + 10}, {0, 20}}, random);
}

// What a rank with only these query heads is given.
AttentionProblem cut(const AttentionProblem& whole, Range heads) {
  AttentionProblem part = whole;
  const AttentionShape& from = whole.shape;
  AttentionShape& to = part.shape;
  to.query_heads = heads.size();
  to.group_offset = (from.group_offset + heads.begin) % from.group_size;
  const Range kv{from.kv_head_of(heads.begin), from.kv_head_of(heads.end - 1) + 1};
  for (Sequence& sequence : part.sequences) {
    const Values& all = sequence.qkv;
    Values qkv(all.rows, to.qkv_columns());
    qkv.paste(all.slice_columns(heads.scaled(from.head_dim)), 0, 0);
    qkv.paste(all.slice_columns({from.key_column(kv.begin), from.key_column(kv.end)}), 0,
              to.key_column(0));
    qkv.paste(all.slice_columns({from.value_column(kv.begin), from.value_column(kv.end)}), 0,
              to.value_column(0));
    sequence.qkv = qkv;
  }
  return part;
}

TEST_P(Kernels, LinearGivesTheSameBitsFromRunToRun) {
  use_threads(2);
  with_seeds(6, [&](Random& random) {
    const LinearProblem problem = some_linear(random.pick({1, 6, 50}), sized(500, 64), random);
    SCOPED_TRACE(problem.shape);
    const Values first = solve(rig(), problem, random);
    EXPECT_TRUE(same_bits(solve(rig(), problem, random), first));
  });
}

TEST_P(Kernels, AttentionGivesTheSameBitsFromRunToRun) {
  use_threads(2);
  with_seeds(2, [&](Random& random) {
    const AttentionProblem problem = some_attention(sized(600, 64), random);
    SCOPED_TRACE(problem);
    const auto run = [&](Random same_choices) {
      AttentionDriver driver(rig(), problem, same_choices);
      driver.step({38, 19});
      driver.step({1, 1});
      driver.step({1, 0});
      return driver.output();
    };
    EXPECT_TRUE(same_bits(run(random), run(random)));
  });
}

TEST_P(Kernels, LinearBitsDoNotDependOnTheRowCut) {
  if (!rig().device().is_host()) GTEST_SKIP() << host_only;
  with_seeds(16, [&](Random& random) {
    const LinearProblem problem = some_linear(random.pick({1, 5, 23}), sized(400, 64), random);
    SCOPED_TRACE(problem.shape);
    const Values whole = solve(rig(), problem, random);
    for (const Range outputs : random.pieces(whole.columns, whole.columns - 1)) {
      const Values part = solve(rig(), cut(problem, {0, whole.rows}, outputs, random), random);
      EXPECT_TRUE(same_bits(part, whole.slice_columns(outputs)))
          << "outputs " << outputs.begin << " to " << outputs.end;
    }
  });
}

TEST_P(Kernels, LinearBitsDoNotDependOnBatchNeighbours) {
  if (!rig().device().is_host()) GTEST_SKIP() << host_only;
  with_seeds(10, [&](Random& random) {
    // Many tokens, or rows long enough to be taken in blocks.
    const bool many = random.coin();
    const int64_t count = many ? sized(270, 40) : 30;
    const int64_t columns = many ? random.between(30, 90) : random.between(90, sized(2200, 99));
    const WeightFormat format = random.pick({WeightFormat::f32, WeightFormat::bf16});
    const LinearProblem problem =
        random_problem(random_linear_shape(count, 21, columns, format, random), random);
    SCOPED_TRACE(problem.shape);
    const Values whole = solve(rig(), problem, random);
    for (const int64_t size : {int64_t{1}, random.between(2, 8), random.between(9, 29)}) {
      const int64_t first = random.between(0, count - size);
      const Range tokens{first, first + size};
      const Values part = solve(rig(), cut(problem, tokens, {0, whole.columns}, random), random);
      EXPECT_TRUE(same_bits(part, whole.slice_rows(tokens)))
          << "tokens " << tokens.begin << " to " << tokens.end;
    }
  });
}

// Drafts count on this, on every device.
TEST_P(Kernels, LinearGivesATokenTheSameBitsInAnyShortStep) {
  with_seeds(24, [&](Random& random) {
    // Rows that one block of a GPU's threads holds, and longer ones.
    const int64_t columns = random.pick({random.between(30, 600), random.between(4100, 4400)});
    const WeightFormat format = random.coin()
                                    ? random.pick(quantized_formats)
                                    : random.pick({WeightFormat::f32, WeightFormat::bf16});
    const int64_t outputs = random.between(1, columns > 600 ? 20 : 150);
    const LinearProblem problem = random_problem(
        random_linear_shape(short_step_tokens, outputs, columns, format, random), random);
    SCOPED_TRACE(problem.shape);
    const Values whole = solve(rig(), problem, random);
    for (const int64_t size : {int64_t{1}, random.between(2, 8)}) {
      const int64_t first = random.between(0, short_step_tokens - size);
      const Range tokens{first, first + size};
      const Values part = solve(rig(), cut(problem, tokens, {0, outputs}, random), random);
      EXPECT_TRUE(same_bits(part, whole.slice_rows(tokens))) << size << " tokens";
    }
  });
}

// The number of tokens decides how a quantized block is multiplied.
TEST_P(Kernels, QuantizedLinearBitsDoNotDependOnTheNumberOfTokens) {
  if (!rig().device().is_host()) GTEST_SKIP() << host_only;
  for (const WeightFormat format : quantized_formats) {
    with_seeds(2, [&](Random& random) {
      constexpr int64_t count = 141;
      const LinearProblem problem = random_problem(
          random_linear_shape(count, 21, random.between(260, 400), format, random), random);
      SCOPED_TRACE(problem.shape);
      const Values whole = solve(rig(), problem, random);
      for (const int64_t size : {1, 5, 13, 14, 31, 35}) {
        const Range tokens{count - size, count};
        const Values part = solve(rig(), cut(problem, tokens, {0, whole.columns}, random), random);
        EXPECT_TRUE(same_bits(part, whole.slice_rows(tokens))) << size << " tokens";
      }
    });
  }
}

TEST_P(Kernels, LinearBitsDoNotDependOnThreads) {
  if (!rig().device().is_host()) GTEST_SKIP() << host_only;
  with_seeds(6, [&](Random& random) {
    const LinearProblem problem = some_linear(random.pick({1, 7, 70}), sized(500, 64), random);
    SCOPED_TRACE(problem.shape);
    use_threads(1);
    const Values alone = solve(rig(), problem, random);
    for (const int threads : {2, 3}) {
      use_threads(threads);
      EXPECT_TRUE(same_bits(solve(rig(), problem, random), alone)) << threads << " threads";
    }
  });
}

// Each call of solve() also deals other pages, with other stale data.
TEST_P(Kernels, AttentionBitsDoNotDependOnChunkingOrPages) {
  if (!rig().device().is_host()) GTEST_SKIP() << host_only;
  with_seeds(5, [&](Random& random) {
    const AttentionProblem problem =
        some_attention(page_tokens * random.pick({1, 3, 4, 8, 13}), random);
    SCOPED_TRACE(problem);
    const Values whole = solve(rig(), problem, Chunking::whole, random);
    EXPECT_TRUE(same_bits(solve(rig(), problem, Chunking::token_by_token, random), whole));
    EXPECT_TRUE(same_bits(solve(rig(), problem, Chunking::mixed, random), whole));
  });
}

// As a token and its draft. The runs cross into a new page, which changes how keys are dealt.
TEST_P(Kernels, AttentionGivesAShortRunTheBitsOfSingleTokens) {
  struct Case {
    DType dtype;
    int64_t head_dim;
    int64_t group_size;
    int64_t window;
    int64_t pages;
  };
  for (const Case& chosen :
       {Case{DType::bf16, 12, 2, 0, 1}, Case{DType::bf16, sized(64, 16), 4, 0, sized(16, 3)},
        Case{DType::bf16, sized(128, 72), 4, 0, sized(33, 1)},
        Case{DType::bf16, sized(128, 8), 1, 5, 2}, Case{DType::bf16, sized(64, 8), 7, 130, 4},
        Case{DType::bf16, 8, 17, 70, 2},
        Case{DType::bf16, max_gpu_head_dim, sized(2, 1), 0, sized(17, 1)},
        Case{DType::bf16, widest_head(), sized(2, 1), 66, 2},
        Case{DType::f32, sized(64, 8), 2, 0, sized(16, 3)}, Case{DType::f32, 12, 1, 130, 4}}) {
    with_seed([&](Random& random) {
      const int64_t heads = sized(3 * chosen.group_size, std::min<int64_t>(chosen.group_size, 2));
      AttentionShape shape = random_attention_shape(heads, chosen.head_dim, chosen.dtype, random);
      shape.group_size = chosen.group_size;
      shape.group_offset = 0;
      shape.window = chosen.window;
      const int64_t first = (chosen.pages * page_tokens) - random.between(3, 12);
      const int64_t longest = sized(short_step_tokens, chosen.head_dim > 16 ? 11 : 16);
      const AttentionProblem problem =
          random_problem(shape, {{first, first + 2 + longest}}, random);
      SCOPED_TRACE(problem);
      AttentionDriver driver(rig(), problem, random);
      driver.step({2});
      driver.step({longest});
      EXPECT_TRUE(
          same_bits(driver.output(), solve(rig(), problem, Chunking::token_by_token, random)));
    });
  }
}

TEST_P(Kernels, AttentionBitsDoNotDependOnTheHeadCut) {
  if (!rig().device().is_host()) GTEST_SKIP() << host_only;
  with_seeds(5, [&](Random& random) {
    const AttentionProblem problem = some_attention(2 * page_tokens, random);
    SCOPED_TRACE(problem);
    const Values whole = solve(rig(), problem, Chunking::whole, random);
    for (const Range heads : random.pieces(problem.shape.query_heads, 2)) {
      const Values part = solve(rig(), cut(problem, heads), Chunking::mixed, random);
      EXPECT_TRUE(same_bits(part, whole.slice_columns(heads.scaled(problem.shape.head_dim))))
          << "heads " << heads.begin << " to " << heads.end;
    }
  });
}

TEST_P(Kernels, AttentionBitsDoNotDependOnBatchNeighbours) {
  if (!rig().device().is_host()) GTEST_SKIP() << host_only;
  with_seeds(3, [&](Random& random) {
    AttentionProblem problem = some_attention(2 * page_tokens, random);
    problem.sequences.push_back(random_sequence(problem.shape, {150, 151}, random));
    SCOPED_TRACE(problem);
    const Values together = solve(rig(), problem, Chunking::whole, random);
    Values apart;
    for (const Sequence& sequence : problem.sequences) {
      const AttentionProblem one{problem.shape, problem.query_norm, problem.key_norm, {sequence}};
      apart.append_rows(solve(rig(), one, Chunking::whole, random));
    }
    EXPECT_TRUE(same_bits(apart, together));
  });
}

TEST_P(Kernels, AttentionBitsDoNotDependOnThreads) {
  if (!rig().device().is_host()) GTEST_SKIP() << host_only;
  with_seeds(3, [&](Random& random) {
    const AttentionProblem problem = some_attention(sized(900, 300), random);
    SCOPED_TRACE(problem);
    const auto run = [&](int threads) {
      use_threads(threads);
      AttentionDriver driver(rig(), problem, random);
      driver.step({39, 20});
      // A single token is where threads may share out the keys.
      driver.step({1, 0});
      return driver.output();
    };
    const Values alone = run(1);
    EXPECT_TRUE(same_bits(run(2), alone));
    EXPECT_TRUE(same_bits(run(3), alone));
  });
}

TEST(Arithmetic, TheBestInstructionsForOneGiveTheBitsOfAllThatHaveIt) {
  const auto digest_on = [](Isa isa) {
    Rig rig(open_cpu_device({.isa = isa}));
    Random random(1);
    for (int64_t index = 0; index < 30; ++index) {
      const int64_t tokens = random.pick({1, 9, 35});
      const LinearShape shape = random_linear_shape(tokens, 19, 300, any_format(random), random);
      solve(rig, random_problem(shape, random), random);
      if (index % 8 == 0) solve(rig, some_attention(90, random), Chunking::mixed, random);
    }
    return rig.digest();
  };
  for (const Isa isa : supported_isas()) {
    const Isa best = best_isa_for(arithmetic_of(isa));
    EXPECT_GE(best, isa);
    EXPECT_EQ(arithmetic_of(best), arithmetic_of(isa));
    EXPECT_EQ(digest_on(best), digest_on(isa)) << name_of(isa);
  }
}

}  // namespace
}  // namespace shardlm::test
