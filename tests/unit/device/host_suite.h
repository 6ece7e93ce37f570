// The fixture for the kernels of device/host_kernels.h, which no GPU runs.
#pragma once

#include "unit/device/suite.h"

namespace shardlm::test {

class HostKernels : public Kernels {};

}  // namespace shardlm::test
