// The CPU's Queue: cuts each kernel into pieces for a thread team, and runs it at once.
#pragma once

#include <memory>

#include "device/cpu/cpu_device.h"
#include "device/cpu/simd_kernels.h"

namespace shardlm {

std::unique_ptr<Queue> create_cpu_queue(Device& device, const CpuSettings& settings, Isa isa,
                                        const SimdKernels& simd);

}  // namespace shardlm
