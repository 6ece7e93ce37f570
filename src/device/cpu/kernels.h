// The CPU's kernels. Each is an overload of run_on_cpu in its operation's folder, which cuts it
// into tasks for the threads. How it is cut changes no bit of its result.
#pragma once

#include "device/cpu/kernel_context.h"

namespace shardlm {

// Null if this build or processor cannot run `isa`.
const CpuKernels* find_cpu_kernels(Isa isa);

// Those with no vector code of their own. kernels.cpp has the rest.
void run_on_cpu(const Linear& kernel, KernelContext& context);
void run_on_cpu(const Route& kernel, KernelContext& context);
void run_on_cpu(const RouteGradient& kernel, KernelContext& context);
void run_on_cpu(const ScaleChoices& kernel, KernelContext& context);
void run_on_cpu(const ScaleChoicesGradient& kernel, KernelContext& context);
void run_on_cpu(const ExpertsUp& kernel, KernelContext& context);
void run_on_cpu(const ExpertsDown& kernel, KernelContext& context);

}  // namespace shardlm
