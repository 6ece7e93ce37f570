// TopCandidates against a sort and a plain sum.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "unit/device/suite.h"

namespace shardlm::test {
namespace {

struct Candidates {
  Values ids;
  Values values;
  Values log_sums;
};

Candidates solve(Rig& rig, const Values& logits, int64_t count, Random random) {
  const TopCandidates kernel{
      .logits = rig.input(logits, DType::f32, any_layout(random)),
      .ids = rig.output(logits.rows, count, DType::i32, any_layout(random)),
      .values = rig.output(logits.rows, count, DType::f32, any_layout(random)),
      .log_sums = rig.output(logits.rows, 1, DType::f32, any_layout(random))};
  rig.queue().run(kernel);
  return {rig.read(kernel.ids), rig.read(kernel.values), rig.read(kernel.log_sums)};
}

void check_row(const Values& all_logits, const Candidates& actual, int64_t row) {
  SCOPED_TRACE(testing::Message() << "row " << row << " of " << all_logits.rows << " x "
                                  << all_logits.columns << ", count " << actual.ids.columns);
  const double* logits = all_logits[row];
  const int64_t count = actual.ids.columns;
  std::vector<int64_t> ids(all_logits.columns);
  std::iota(ids.begin(), ids.end(), 0);
  std::partial_sort(ids.begin(), ids.begin() + count, ids.end(), [&](int64_t left, int64_t right) {
    return logits[left] != logits[right] ? logits[left] > logits[right] : left < right;
  });
  ids.resize(count);
  Values values(1, count);
  std::ranges::transform(ids, values.cells.begin(), [&](int64_t id) { return logits[id]; });
  EXPECT_TRUE(same_values(actual.ids.slice_rows({row, row + 1}), row_of(ids)));
  EXPECT_TRUE(same_values(actual.values.slice_rows({row, row + 1}), values));

  const double largest = values[0][0];
  if (largest == -infinity) {
    EXPECT_EQ(actual.log_sums[row][0], -infinity);
    return;
  }
  double sum = 0;
  for (int64_t id = 0; id < all_logits.columns; ++id) {
    sum += std::exp(logits[id] - largest);
  }
  // The sum's relative error, and a few roundings of the result.
  const double error = f32_error * (1 + ((std::abs(largest) + std::log(sum)) / 10));
  EXPECT_NEAR(actual.log_sums[row][0], largest + std::log(sum), error);
}

void check(Rig& rig, const Values& logits, int64_t count, Random& random) {
  const Candidates actual = solve(rig, logits, std::min(count, logits.columns), random);
  for (int64_t row = 0; row < logits.rows; ++row) {
    check_row(logits, actual, row);
  }
}

template <class Logit>
Values logits_from(int64_t rows, int64_t vocabulary, const Logit& logit_of_id) {
  Values logits(rows, vocabulary);
  for (int64_t index = 0; index < rows * vocabulary; ++index) {
    logits.cells[index] = static_cast<float>(logit_of_id(index % vocabulary));
  }
  return logits;
}

int64_t any_count(Random& random) {
  return random.pick<int64_t>({1, random.between(2, max_candidates), max_candidates});
}

TEST_P(Kernels, TopCandidatesAreRightForEachSizeOfVocabulary) {
  use_threads(3);
  for (const int64_t vocabulary : {1, 2, 15, 63, 64, 65, 257, 1024, 4099, 50257, 152064}) {
    if (small_cases_only() && vocabulary > 5000) continue;
    for (const int64_t count : {int64_t{1}, max_candidates}) {
      with_seed([&](Random& random) {
        const int64_t rows = vocabulary > 5000 ? 1 : random.between(1, 5);
        // Far from zero, exp() of a logit overflows or vanishes.
        const double center = random.pick({0.0, 200.0, -200.0});
        const Values logits = logits_from(rows, vocabulary, [&](int64_t id) {
          const bool at_an_end = id == 0 || id == vocabulary - 1;
          return center + (at_an_end ? random.real(7, 9) : random.real(-8, 8));
        });
        check(rig(), logits, count, random);
      });
    }
  }
}

TEST_P(Kernels, TopCandidatesBreakTiesTowardTheLowestId) {
  use_threads(2);
  with_seeds(12, [&](Random& random) {
    const auto vocabulary = random.pick<int64_t>({70, 1000, sized(20000, 2500)});
    const auto rarity = random.pick<int64_t>({1, 10, vocabulary / 20});
    const Values logits = logits_from(2, vocabulary, [&](int64_t /*id*/) {
      return random.between(1, rarity) == 1 ? random.pick({0.0, -0.0}) : -30.0;
    });
    check(rig(), logits, any_count(random), random);
  });
}

TEST_P(Kernels, TopCandidatesMayAllLieTogetherOrAtEvenSteps) {
  for (const int64_t period : {1, 32, 256, 1024}) {
    with_seed([&](Random& random) {
      const Values logits = logits_from(1, sized(9000, 2100), [&](int64_t id) {
        return (static_cast<double>(id) / 256) + (id % period == 0 ? 50 : 0);
      });
      check(rig(), logits, max_candidates, random);
    });
  }
}

TEST_P(Kernels, TopCandidatesTakeMinusInfinityAsTheLeastLogit) {
  for (const int64_t finite : {0, 1, 5, 200}) {
    with_seeds(3, [&](Random& random) {
      Values logits(1, random.pick<int64_t>({3, 300, sized(20000, 2500)}), -infinity);
      for (int64_t index = 0; index < finite; ++index) {
        const int64_t id = random.between(0, logits.columns - 1);
        logits[0][id] = static_cast<float>(random.real(-5, 5));
      }
      check(rig(), logits, any_count(random), random);
    });
  }
}

TEST_P(Kernels, NanOrInfinityShowsInTheLogSumOfItsRowAlone) {
  for (const double bad : {std::numeric_limits<double>::quiet_NaN(), infinity}) {
    with_seeds(12, [&](Random& random) {
      const auto vocabulary = random.pick<int64_t>({1, 37, sized(9000, 2500)});
      Values logits = random.values(3, vocabulary, 4);
      if (random.coin()) {
        // Amid masked logits, where a device may skip whole blocks.
        std::fill_n(logits[1], vocabulary, -infinity);
        logits[1][vocabulary / 2] = 1;
      }
      const auto id = random.pick<int64_t>({0, random.between(0, vocabulary - 1), vocabulary - 1});
      logits[1][id] = bad;
      const int64_t count = std::min(any_count(random), vocabulary);
      const Candidates actual = solve(rig(), logits, count, random);
      EXPECT_FALSE(std::isfinite(actual.log_sums[1][0]))
          << bad << " at " << id << " of " << vocabulary;
      check_row(logits, actual, 0);
      check_row(logits, actual, 2);
    });
  }
}

TEST_P(Kernels, TopCandidatesWithoutRowsWriteNothing) {
  with_seeds(4, [&](Random& random) { check(rig(), Values(0, 100), 5, random); });
}

TEST_P(Kernels, LogSumsHaveTheSameBitsOnEveryRunAndWithAnyThreads) {
  with_seed([&](Random& random) {
    const Values logits = random.values(2, sized(30000, 2500), 4);
    const Values first = solve(rig(), logits, 8, random).log_sums;
    for (const int threads : {1, 2, 3}) {
      use_threads(threads);
      EXPECT_TRUE(same_bits(solve(rig(), logits, 8, random).log_sums, first));
    }
  });
}

}  // namespace
}  // namespace shardlm::test
