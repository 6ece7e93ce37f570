// ChooseGroups against scores in plain double precision, over shuffled pages that start as NaN.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "unit/device/reference.h"
#include "unit/device/suite.h"

namespace shardlm::test {
namespace {

struct IndexerProblem {
  IndexShape shape;
  DType input_dtype = DType::f32;
  int64_t query_heads = 1;
  int64_t chosen = 1;
  NormValues query_norm;
  NormValues key_norm;
  float weight_offset = 0;
  Values frequencies;
  // For each sequence, a row for each position.
  std::vector<Values> heads;

  int64_t first_choosing() const { return ((chosen + 1) * shape.group_tokens) - 1; }
};

constexpr float indexer_rope_scale = 1.25;

IndexerProblem indexer_problem(DType dtype, int64_t group_tokens, int64_t longest, Random& random) {
  const int64_t head_dim = random.pick<int64_t>({6, 16, 40});
  IndexerProblem problem{.shape = {head_dim, group_tokens, dtype},
                         .input_dtype = dtype == DType::f32 ? dtype : any_narrow(random),
                         .query_heads = random.between(1, 7),
                         .chosen = random.between(1, std::max<int64_t>(1, 40 / group_tokens)),
                         .weight_offset = random.pick({0.0F, 1.0F}),
                         .frequencies = random.values(1, random.between(1, head_dim / 2))};
  for (NormValues* norm : {&problem.query_norm, &problem.key_norm}) {
    *norm = {NormKind::rms, 0.1F, rounded(random.values(1, head_dim), problem.input_dtype)};
  }
  for (const int64_t length : {longest, int64_t{2}, problem.first_choosing() + 6}) {
    problem.heads.push_back(
        rounded(random.values(length, (problem.query_heads + 1) * head_dim), problem.input_dtype));
  }
  return problem;
}

std::vector<double> positioned_head(const IndexerProblem& problem, const Values& raw,
                                    NormValues norm, int64_t position) {
  for (double& weight : norm.weight.cells) {
    weight += problem.weight_offset;
  }
  std::vector<double> head;
  for (const Estimate element : normalized(raw, norm).cells) {
    head.push_back(element.value);
  }
  const int64_t pairs = problem.frequencies.columns;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const double angle =
        static_cast<float>(position) * static_cast<float>(problem.frequencies[0][pair]);
    const double x = indexer_rope_scale * head[pair];
    const double y = indexer_rope_scale * head[pairs + pair];
    head[pair] = (x * std::cos(angle)) - (y * std::sin(angle));
    head[pairs + pair] = (y * std::cos(angle)) + (x * std::sin(angle));
  }
  return head;
}

std::vector<std::vector<double>> group_keys(const IndexerProblem& problem, const Values& heads) {
  const auto [head_dim, size, dtype] = problem.shape;
  const Values raw = rounded(heads.slice_columns({heads.columns - head_dim, heads.columns}), dtype);
  std::vector<std::vector<double>> keys;
  for (int64_t first = 0; first + size <= heads.rows; first += size) {
    Values mean(1, head_dim);
    for (int64_t index = 0; index < size * head_dim; ++index) {
      mean[0][index % head_dim] += raw[first][index] / static_cast<double>(size);
    }
    keys.push_back(positioned_head(problem, mean, problem.key_norm, first));
  }
  return keys;
}

// Of the groups that are complete at a position.
std::vector<Estimate> group_scores(const IndexerProblem& problem, const Values& heads,
                                   const std::vector<std::vector<double>>& keys, int64_t position) {
  const auto [head_dim, size, dtype] = problem.shape;
  const double rounding = f32_error + (dtype == DType::bf16 ? 2 * bf16_error : 0);
  std::vector<Estimate> scores((position + 1) / size);
  for (int64_t head = 0; head < problem.query_heads; ++head) {
    const std::vector<double> query = positioned_head(
        problem, heads.slice({position, position + 1}, Range{head, head + 1}.scaled(head_dim)),
        problem.query_norm, position);
    for (size_t group = 0; group < scores.size(); ++group) {
      double dot = 0;
      for (int64_t index = 0; index < head_dim; ++index) {
        dot += query[index] * keys[group][index];
        scores[group].error += rounding * std::abs(query[index] * keys[group][index]);
      }
      scores[group].value += std::max(dot, 0.0);
    }
  }
  return scores;
}

// No group that is left out may be clearly better than one that is chosen.
void check_choices(const IndexerProblem& problem, const Values& heads, const Values& groups,
                   int64_t step) {
  const auto keys = group_keys(problem, heads);
  for (int64_t position = problem.first_choosing(); position < heads.rows; position += step) {
    const std::vector<Estimate> scores = group_scores(problem, heads, keys, position);
    const double* next = groups[position];
    double worst_chosen = infinity;
    double best_left = 0;
    for (int64_t group = 0; group < std::ssize(scores); ++group) {
      const auto [value, error] = scores[group];
      if (next < groups[position] + problem.chosen && *next == static_cast<double>(group)) {
        worst_chosen = std::min(worst_chosen, value + error);
        ++next;
      } else {
        best_left = std::max(best_left, value - error);
      }
    }
    ASSERT_EQ(next - groups[position], problem.chosen) << "at position " << position;
    ASSERT_EQ(*next, scores.size()) << "at position " << position;
    ASSERT_GE(worst_chosen, best_left) << "at position " << position;
  }
}

class IndexerDriver {
 public:
  IndexerDriver(Rig& rig, const IndexerProblem& problem, Random& random)
      : rig_(rig), problem_(problem) {
    // Each sequence lists as many pages, with room for a draft.
    stride_ = divide_up(problem.heads.front().rows + problem.first_choosing(), page_tokens) + 2;
    const int64_t pages = stride_ * std::ssize(problem.heads);
    const int64_t bytes = pages * problem.shape.page_bytes();
    kernel_ = {
        .query_norm = rig.input(problem.query_norm, Layout::odd, problem.input_dtype),
        .key_norm = rig.input(problem.key_norm, Layout::odd, problem.input_dtype),
        .frequencies = rig.input(problem.frequencies, DType::f32, Layout::odd),
        .rope_scale = indexer_rope_scale,
        .batch = {.pages = rig.input(row_of(random.permutation(pages)), DType::i32, Layout::dense)},
        .cache = {problem.shape, rig.allocate(bytes, MemoryUse::dense)}};
    kernel_.query_norm.weight_offset = kernel_.key_norm.weight_offset = problem.weight_offset;
    std::memset(kernel_.cache.data, 0xFF, bytes);
  }

  // Each sequence's choices, in steps of up to `longest_run` of its tokens. With `drafts`, a run
  // ends with wrong tokens, which the next one replaces.
  std::vector<Values> solve(int64_t longest_run, bool drafts, Random& random) {
    std::vector<Values> chosen(problem_.heads.size());
    for (;;) {
      Values runs;
      Values heads;
      std::vector<Range> kept(chosen.size());
      for (int64_t index = 0; index < std::ssize(chosen); ++index) {
        const Values& own = problem_.heads[index];
        const int64_t first = chosen[index].rows;
        const int64_t tokens = std::min(own.rows - first, random.between(1, longest_run));
        if (tokens == 0) continue;
        const int64_t wrong = drafts ? random.between(1, 6) : 0;
        runs.append_rows(row_of({heads.rows, tokens + wrong, first, index * stride_}));
        kept[index] = {heads.rows, heads.rows + tokens};
        heads.append_rows(own.slice_rows({first, first + tokens}));
        heads.append_rows(rounded(random.values(wrong, own.columns, 9), problem_.input_dtype));
      }
      if (runs.rows == 0) return chosen;
      kernel_.batch.runs = rig_.input(runs, DType::i32, Layout::dense);
      kernel_.heads = rig_.input(heads, problem_.input_dtype, any_layout(random));
      kernel_.output = rig_.output(heads.rows, problem_.chosen + 1, DType::i32, any_layout(random));
      rig_.queue().run(kernel_);
      const Values output = rig_.read(kernel_.output);
      for (size_t index = 0; index < chosen.size(); ++index) {
        chosen[index].append_rows(output.slice_rows(kept[index]));
      }
    }
  }

 private:
  Rig& rig_;
  const IndexerProblem& problem_;
  int64_t stride_;
  ChooseGroups kernel_;
};

std::vector<Values> choose_at_once(Rig& rig, const IndexerProblem& problem, Random& random) {
  return IndexerDriver(rig, problem, random).solve(1'000'000, /*drafts=*/false, random);
}

TEST_P(HostKernels, TheIndexerChoosesTheGroupsWithTheHighestScores) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const int64_t group_tokens : {1, 2, 4, 8, 64}) {
      with_seed([&](Random& random) {
        const IndexerProblem problem =
            indexer_problem(dtype, group_tokens, 100 + (4 * group_tokens), random);
        const std::vector<Values> chosen = choose_at_once(rig(), problem, random);
        for (size_t index = 0; index < chosen.size(); ++index) {
          check_choices(problem, problem.heads[index], chosen[index], 1);
        }
      });
    }
  }
}

TEST_P(HostKernels, TheIndexerIsRightWhereThreadsShareAContext) {
  with_seeds_twice(1, [&](Random& random) {
    const IndexerProblem problem = indexer_problem(DType::f32, 4, 2300, random);
    check_choices(problem, problem.heads.front(), choose_at_once(rig(), problem, random).front(),
                  97);
  });
}

TEST_P(HostKernels, TheIndexerGivesTiesToTheEarliestGroups) {
  with_seed([&](Random& random) {
    IndexerProblem problem = indexer_problem(DType::f32, 2, 1, random);
    problem.chosen = 4;
    problem.query_heads = 1;
    problem.weight_offset = 0;
    problem.key_norm = problem.query_norm;
    problem.frequencies = Values(1, 1);
    // Groups 5 and 17 match the queries, and all others oppose them and so score zero.
    const int64_t head_dim = problem.shape.head_dim;
    Values heads(60, 2 * head_dim, 1);
    for (int64_t position = 0; position < heads.rows; ++position) {
      if (position / 2 != 5 && position / 2 != 17) {
        std::fill_n(heads[position] + head_dim, head_dim, -1);
      }
    }
    problem.heads = {heads};
    const Values chosen = choose_at_once(rig(), problem, random).front();
    EXPECT_TRUE(same_values(chosen.slice_rows({9, 10}), row_of({0, 1, 2, 3, 5})));
    EXPECT_TRUE(same_values(chosen.slice_rows({34, 35}), row_of({0, 1, 2, 5, 17})));
    EXPECT_TRUE(same_values(chosen.slice_rows({59, 60}), row_of({0, 1, 5, 17, 30})));
  });
}

TEST_P(HostKernels, TheIndexerChoosesAlikeInAnyChunksAndThreadsAndAfterDraftsAreTakenBack) {
  with_seeds(8, [&](Random& random) {
    const IndexerProblem problem =
        indexer_problem(any_narrow(random), random.pick<int64_t>({1, 4, 4, 32}), 150, random);
    use_threads(1);
    const std::vector<Values> whole = choose_at_once(rig(), problem, random);
    use_threads(3);
    for (const auto& [longest_run, drafts] : {std::pair{1, false}, {50, false}, {5, true}}) {
      const std::vector<Values> chosen =
          IndexerDriver(rig(), problem, random).solve(longest_run, drafts, random);
      for (size_t index = 0; index < whole.size(); ++index) {
        EXPECT_TRUE(same_values(chosen[index], whole[index]));
      }
    }
  });
}

}  // namespace
}  // namespace shardlm::test
