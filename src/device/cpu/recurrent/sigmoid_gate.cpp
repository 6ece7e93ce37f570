// The gate of gated attention.
#include "device/cpu/dispatch.h"
#include "device/cpu/host_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/recurrent/sigmoid_gate.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "device/cpu/activation-inl.h"
#include "device/cpu/training/row-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

void gate_row(const SigmoidGate& kernel, int64_t row) {
  const Row values(kernel.values, row);
  const float* gate = kernel.gate.row<float>(row);
  for (int64_t index = 0; index < kernel.values.columns; index += lanes) {
    const int64_t left = kernel.values.columns - index;
    values.set(times_sigmoid(values.get(index, left), load(gate + index, left)), index, left);
  }
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardlm {

void run_on_cpu(const SigmoidGate& kernel, KernelContext& context) {
  context.for_each_row(
      kernel.values, [&](int64_t row) { SHARDLM_BUILT_FOR(context.isa(), gate_row)(kernel, row); });
}

}  // namespace shardlm
#endif
