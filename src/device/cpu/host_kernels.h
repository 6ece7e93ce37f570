// The kernels of experts and of recurrent layers. How one is cut into tasks changes no bit.
#pragma once

#include "device/cpu/kernel_context.h"
#include "device/host_kernels.h"

namespace shardlm {

void run_on_cpu(const Route& kernel, KernelContext& context);
void run_on_cpu(const ExpertsUp& kernel, KernelContext& context);
void run_on_cpu(const ExpertsDown& kernel, KernelContext& context);
void run_on_cpu(const SigmoidGate& kernel, KernelContext& context);
void run_on_cpu(const DeltaRule& kernel, KernelContext& context);

}  // namespace shardlm
