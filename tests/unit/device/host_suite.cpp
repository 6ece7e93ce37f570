#include "unit/device/host_suite.h"

#include <vector>

namespace shardlm::test {
namespace {

std::vector<TestDevice> host_devices() {
  std::vector<TestDevice> devices = test_devices();
  std::erase_if(devices, [](const TestDevice& device) { return device.needs_gpu; });
  return devices;
}

}  // namespace

INSTANTIATE_TEST_SUITE_P(, HostKernels, testing::ValuesIn(host_devices()),
                         testing::PrintToStringParamName());

}  // namespace shardlm::test
