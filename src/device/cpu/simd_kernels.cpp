// Compiles the *-inl.h kernels for each instruction set. Highway does so by including this file
// again for each.
#include "device/cpu/simd_kernels.h"

#include "device/cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/simd_kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "device/cpu/attention-inl.h"
#include "device/cpu/cache_write-inl.h"
#include "device/cpu/candidates-inl.h"
#include "device/cpu/linear-inl.h"

namespace shardlm::HWY_NAMESPACE {

constexpr SimdKernels kernels{
    .bf16_operand = HWY_NATIVE_DOT_BF16 ? DType::bf16 : DType::f32,
    .make_operands = make_operands,
    .project = project,
    .store_keys_and_values = store_keys_and_values,
    .attend = attend,
    .digest_segment = digest_segment,
    .combine_digests = combine_digests,
    .top_candidates = top_candidates,
};

}  // namespace shardlm::HWY_NAMESPACE

#if HWY_ONCE
namespace shardlm {

const SimdKernels& simd_kernels(Isa isa) {
  return *SHARDLM_BUILT_FOR(isa, kernels);
}

const SimdKernels* find_simd_kernels(Isa isa) {
  // One build serves both makers' AVX-512 BF16, so that their processors give the same bits.
  constexpr std::array<int64_t, 4> targets{~int64_t{0}, HWY_AVX2, HWY_AVX3,
                                           HWY_AVX3_ZEN4 | HWY_AVX3_SPR};
  const bool is_supported = (hwy::SupportedTargets() & targets[static_cast<size_t>(isa)]) != 0;
  return is_supported ? SHARDLM_BUILT_FOR(isa, kernels) : nullptr;
}

}  // namespace shardlm
#endif
