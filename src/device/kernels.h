// Every kernel that a Queue runs. A kernel is a struct of its arguments, in its operation's header
// under ops/, which says what it computes. Its `name` shows in profiles and errors.
//
// All tensors are in the device's memory, may have any stride and alignment unless stated, and are
// f32 unless stated. A "narrow" tensor is f32 or bf16, the same for all of a kernel's narrow ones.
// Sums are kept in f32. A kernel with an empty output does nothing. It gives the same bits each
// time that it runs with the same shapes and settings.
#pragma once

#include <variant>

#include "device/ops/activation.h"
#include "device/ops/attention.h"
#include "device/ops/delta_rule.h"
#include "device/ops/elementwise.h"
#include "device/ops/experts.h"
#include "device/ops/history.h"
#include "device/ops/indexer.h"
#include "device/ops/loss.h"
#include "device/ops/matmul.h"
#include "device/ops/norm.h"
#include "device/ops/optimizer.h"
#include "device/ops/rope.h"
#include "device/ops/rows.h"
#include "device/ops/sampling.h"

namespace shardlm {

using Kernel = std::variant<
    Activate, ActivateGradient, AdamUpdate, AddSquares, Attention, ChooseGroups, Clear, ColumnSums,
    Convert, Convolve, ConvolveGradient, ConvolveRuns, CopyBytes, CrossEntropy, DeltaRule,
    DeltaScan, DeltaScanGradient, Embed, ExpertsDown, ExpertsUp, GatherRows, GridMatmul, Linear,
    Matmul, Multiply, Normalize, NormalizeGradient, RopeAngles, Rotate, RoundInput, Route,
    RouteGradient, ScaleChoices, ScaleChoicesGradient, ScatterRows, SelectRows, SelfAttention,
    SelfAttentionGradient, SgdUpdate, SigmoidGate, SigmoidGateGradient, SoftCap, SoftCapGradient,
    SumSquares, TopCandidates, TransposeWeights, WeighRows, WeighRowsGradient>;

}  // namespace shardlm
