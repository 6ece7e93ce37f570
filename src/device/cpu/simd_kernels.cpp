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
  const auto if_supported = [](int64_t targets, const SimdKernels* kernels) {
    return (hwy::SupportedTargets() & targets) != 0 ? kernels : nullptr;
  };
  switch (isa) {
    case Isa::portable:
      return &HWY_STATIC_DISPATCH(kernels);
    case Isa::avx2:
      return if_supported(HWY_AVX2, HWY_CHOOSE_AVX2(kernels));
    case Isa::avx512:
      return if_supported(HWY_AVX3, HWY_CHOOSE_AVX3(kernels));
    case Isa::avx512bf16:
      // One build for both makers, so that their processors give the same bits.
      return if_supported(HWY_AVX3_ZEN4 | HWY_AVX3_SPR, HWY_CHOOSE_AVX3_ZEN4(kernels));
  }
  return nullptr;
}

}  // namespace shardlm
#endif
