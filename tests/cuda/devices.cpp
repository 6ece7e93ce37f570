#include "cuda/host_stream.h"
#include "unit/device/suite.h"

namespace shardlm::test {

std::vector<TestDevice> test_devices() {
  const auto open = [](int /*threads*/) { return open_stand_in_gpu(); };
  return {{.name = "cuda_on_host", .open = open, .small_cases_only = true}};
}

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(HostKernels);

}  // namespace shardlm::test
