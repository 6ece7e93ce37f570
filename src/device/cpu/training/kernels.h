// The kernels of training on the CPU. No result depends on the count of threads.
//
// Each .cpp file of this folder includes itself once for each instruction set, through Highway.
#pragma once

#include "device/cpu/dispatch.h"
#include "device/cpu/kernel_context.h"
#include "device/training_kernels.h"

namespace shardlm {

void run_on_cpu(const Matmul& kernel, KernelContext& context);
void run_on_cpu(const Convert& kernel, KernelContext& context);
void run_on_cpu(const Clear& kernel, KernelContext& context);
void run_on_cpu(const GatherRows& kernel, KernelContext& context);
void run_on_cpu(const ScatterRows& kernel, KernelContext& context);
void run_on_cpu(const ColumnSums& kernel, KernelContext& context);
void run_on_cpu(const Normalize& kernel, KernelContext& context);
void run_on_cpu(const NormalizeGradient& kernel, KernelContext& context);
void run_on_cpu(const Activate& kernel, KernelContext& context);
void run_on_cpu(const ActivateGradient& kernel, KernelContext& context);
void run_on_cpu(const Rotate& kernel, KernelContext& context);
void run_on_cpu(const SelfAttention& kernel, KernelContext& context);
void run_on_cpu(const SelfAttentionGradient& kernel, KernelContext& context);
void run_on_cpu(const CrossEntropy& kernel, KernelContext& context);
void run_on_cpu(const SumSquares& kernel, KernelContext& context);
void run_on_cpu(const AdamUpdate& kernel, KernelContext& context);
void run_on_cpu(const SgdUpdate& kernel, KernelContext& context);

}  // namespace shardlm
