// The kernels of training on the CPU. No result depends on the count of threads.
//
// Each .cpp file of this folder includes itself once for each instruction set, through Highway.
#pragma once

#include "device/cpu/dispatch.h"
#include "device/cpu/workshop.h"
#include "device/training_kernels.h"

namespace shardlm {

void run_on_cpu(const Matmul& kernel, Workshop& workshop);
void run_on_cpu(const Convert& kernel, Workshop& workshop);
void run_on_cpu(const Clear& kernel, Workshop& workshop);
void run_on_cpu(const GatherRows& kernel, Workshop& workshop);
void run_on_cpu(const ScatterRows& kernel, Workshop& workshop);
void run_on_cpu(const ColumnSums& kernel, Workshop& workshop);
void run_on_cpu(const Normalize& kernel, Workshop& workshop);
void run_on_cpu(const NormalizeGradient& kernel, Workshop& workshop);
void run_on_cpu(const Activate& kernel, Workshop& workshop);
void run_on_cpu(const ActivateGradient& kernel, Workshop& workshop);
void run_on_cpu(const Rotate& kernel, Workshop& workshop);
void run_on_cpu(const SelfAttention& kernel, Workshop& workshop);
void run_on_cpu(const SelfAttentionGradient& kernel, Workshop& workshop);
void run_on_cpu(const CrossEntropy& kernel, Workshop& workshop);
void run_on_cpu(const SumSquares& kernel, Workshop& workshop);
void run_on_cpu(const AdamUpdate& kernel, Workshop& workshop);
void run_on_cpu(const SgdUpdate& kernel, Workshop& workshop);

}  // namespace shardlm
