// The fixture that runs each test on every device, and the comparisons that the tests share.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <limits>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "device/device.h"
#include "unit/device/rig.h"
#include "unit/device/table.h"

namespace shardlm::test {

struct TestDevice {
  // Letters, digits and underscores: it ends the name of each test.
  std::string name;
  // Only host devices heed `threads`.
  std::function<std::unique_ptr<Device>(int threads)> open;
  // If `open` throws InputError, the tests are skipped, or with SHARDLM_REQUIRE_GPU=1 they fail.
  bool needs_gpu = false;
  bool small_cases_only = false;
};

inline std::ostream& operator<<(std::ostream& stream, const TestDevice& device) {
  return stream << device.name;
}

// The devices that the suite runs on. A test program links one definition of the list.
std::vector<TestDevice> test_devices();

inline constexpr double infinity = std::numeric_limits<double>::infinity();
inline constexpr auto quantized_formats = {WeightFormat::q8, WeightFormat::q6, WeightFormat::q4};

inline WeightFormat any_format(Random& random) {
  return static_cast<WeightFormat>(random.between(0, static_cast<int>(WeightFormat::f16)));
}

class Kernels : public testing::TestWithParam<TestDevice> {
 protected:
  void SetUp() override;

  Rig& rig() { return *rig_; }
  // Opens the device anew. It starts out with one thread.
  void use_threads(int threads);

  static bool small_cases_only() { return GetParam().small_cases_only; }
  int64_t widest_head() { return rig().device().is_host() ? max_head_dim : max_gpu_head_dim; }
  static int64_t sized(int64_t full, int64_t small) { return small_cases_only() ? small : full; }

  // Runs one case with the next seed and frees its memory. Does nothing once the test has failed.
  void with_seed(const std::function<void(Random&)>& check);
  // Runs `count` cases, or a quarter of them for a slow device.
  void with_seeds(int64_t count, const std::function<void(Random&)>& check);
  // Runs the cases on one thread and then on three. What they read must have the same bits.
  void with_seeds_twice(int64_t count, const std::function<void(Random&)>& check);

 private:
  std::unique_ptr<Rig> rig_;
  uint32_t seed_ = 0;
};

// For the kernels, and the mixes of types, that no GPU runs.
class HostKernels : public Kernels {};

// Each element must lie within one of the estimates. NaN lies within none.
testing::AssertionResult within_any(const Values& actual, const std::vector<Estimates>& choices);
testing::AssertionResult within(const Values& actual, const Estimates& expected);

// Neither accepts NaN. Only the second tells 0 from -0.
testing::AssertionResult same_values(const Values& actual, const Values& expected);
testing::AssertionResult same_bits(const Values& actual, const Values& expected);

}  // namespace shardlm::test
