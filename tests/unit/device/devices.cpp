// The real devices, for the kernel suite.
#include "device/cpu/cpu_device.h"
#include "device/cuda/cuda_device.h"
#include "unit/device/suite.h"

namespace shardlm::test {
namespace {

std::vector<TestDevice> host_devices() {
  std::vector<TestDevice> devices;
  for (const Isa isa : supported_isas()) {
    const auto open = [isa](int threads) {
      return open_cpu_device({.threads = threads, .isa = isa});
    };
    devices.push_back({.name = std::string(name_of(isa)), .open = open});
  }
  return devices;
}

}  // namespace

std::vector<TestDevice> test_devices() {
  std::vector<TestDevice> devices = host_devices();
  const auto open_gpu = [](int /*threads*/) { return open_cuda_device(0); };
  devices.push_back({.name = "cuda", .open = open_gpu, .needs_gpu = true});
  return devices;
}

INSTANTIATE_TEST_SUITE_P(, HostKernels, testing::ValuesIn(host_devices()),
                         testing::PrintToStringParamName());

}  // namespace shardlm::test
