// The kernels of experts and of recurrent layers. How one is cut into tasks changes no bit.
#pragma once

#include "device/cpu/workshop.h"
#include "device/host_kernels.h"

namespace shardlm {

void run_on_cpu(const Route& kernel, Workshop& workshop);
void run_on_cpu(const ExpertsUp& kernel, Workshop& workshop);
void run_on_cpu(const ExpertsDown& kernel, Workshop& workshop);
void run_on_cpu(const SigmoidGate& kernel, Workshop& workshop);
void run_on_cpu(const DeltaRule& kernel, Workshop& workshop);

}  // namespace shardlm
