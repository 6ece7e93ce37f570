// The devices that the kernel suite runs on. A test program links one definition of the list.
#pragma once

#include <functional>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "device/device.h"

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

std::vector<TestDevice> test_devices();

}  // namespace shardlm::test
