#include "unit/device/suite.h"

#include <cmath>
#include <cstdlib>
#include <string_view>

#include "base/error.h"

namespace shardlm::test {
namespace {

bool gpu_is_required() {
  const char* setting = std::getenv("SHARDLM_REQUIRE_GPU");  // NOLINT(concurrency-mt-unsafe)
  return setting != nullptr && std::string_view(setting) == "1";
}

// `accepts` and `describe` take the index of a cell.
template <class Cell, class Accepts, class Describe>
testing::AssertionResult compare(const Values& actual, const Table<Cell>& expected,
                                 const Accepts& accepts, const Describe& describe) {
  invariant(actual.rows == expected.rows && actual.columns == expected.columns,
            "compared tables have one shape");
  int64_t wrong = 0;
  int64_t first = 0;
  for (int64_t index = std::ssize(actual.cells) - 1; index >= 0; --index) {
    if (accepts(index)) continue;
    ++wrong;
    first = index;
  }
  if (wrong == 0) return testing::AssertionSuccess();
  testing::Message message;
  message << wrong << " of " << actual.rows << " x " << actual.columns << " are wrong. Row "
          << first / actual.columns << ", column " << first % actual.columns << " is "
          << actual.cells[first] << ", expected";
  describe(message, first);
  return testing::AssertionFailure() << message;
}

testing::AssertionResult compare_exactly(const Values& actual, const Values& expected,
                                         bool with_sign) {
  const auto accepts = [&](int64_t index) {
    const double left = actual.cells[index];
    const double right = expected.cells[index];
    return left == right && (!with_sign || std::signbit(left) == std::signbit(right));
  };
  const auto describe = [&](testing::Message& message, int64_t index) {
    message << " " << expected.cells[index];
  };
  return compare(actual, expected, accepts, describe);
}

}  // namespace

void Kernels::SetUp() {
  try {
    use_threads(1);
  } catch (const InputError& error) {
    if (!GetParam().needs_gpu || gpu_is_required()) FAIL() << error.what();
    GTEST_SKIP() << error.what();
  }
}

void Kernels::use_threads(int threads) {
  rig_.reset();
  rig_ = std::make_unique<Rig>(GetParam().open(threads));
}

void Kernels::with_seed(const std::function<void(Random&)>& check) {
  if (HasFailure()) return;
  SCOPED_TRACE(testing::Message() << "seed " << ++seed_);
  Random random(seed_);
  check(random);
  rig_->release();
}

void Kernels::with_seeds(int64_t count, const std::function<void(Random&)>& check) {
  for (int64_t index = 0; index < sized(count, divide_up(count, 4)); ++index) {
    with_seed(check);
  }
}

void Kernels::with_seeds_twice(int64_t count, const std::function<void(Random&)>& check) {
  const uint32_t first_seed = seed_;
  std::vector<size_t> digests;
  for (const int threads : {1, 3}) {
    seed_ = first_seed;
    use_threads(threads);
    with_seeds(count, check);
    digests.push_back(rig_->digest());
  }
  if (!HasFailure()) {
    EXPECT_EQ(digests[0], digests[1]) << "the second run gave other bits";
  }
}

testing::AssertionResult within_any(const Values& actual, const std::vector<Estimates>& choices) {
  const auto accepts = [&](int64_t index) {
    return std::ranges::any_of(choices, [&](const Estimates& choice) {
      const auto [value, error] = choice.cells[index];
      return std::isfinite(error) && std::abs(actual.cells[index] - value) <= error;
    });
  };
  const auto describe = [&](testing::Message& message, int64_t index) {
    for (const Estimates& choice : choices) {
      message << " (" << choice.cells[index].value << " +- " << choice.cells[index].error << ")";
    }
  };
  return compare(actual, choices.front(), accepts, describe);
}

testing::AssertionResult within(const Values& actual, const Estimates& expected) {
  return within_any(actual, {expected});
}

testing::AssertionResult same_values(const Values& actual, const Values& expected) {
  return compare_exactly(actual, expected, false);
}

testing::AssertionResult same_bits(const Values& actual, const Values& expected) {
  return compare_exactly(actual, expected, true);
}

INSTANTIATE_TEST_SUITE_P(, Kernels, testing::ValuesIn(test_devices()),
                         testing::PrintToStringParamName());

}  // namespace shardlm::test
