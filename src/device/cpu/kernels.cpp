// Builds the small operations for each instruction set, and finds any kernel's build.
//
// Highway includes such a file again for each set, and parsing Highway costs more than most
// operations do, so they share this one. A *-inl.h file that only one file includes has no guard.
#include <array>
#include <utility>
#include <variant>

#include "device/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/kernels.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/activation/activation-inl.h"
#include "device/cpu/delta_rule/delta_rule-inl.h"
#include "device/cpu/loss/cross_entropy-inl.h"
#include "device/cpu/norm/norm-inl.h"
#include "device/cpu/optimizer/optimizer-inl.h"
#include "device/cpu/rope/rope-inl.h"
#include "device/cpu/rows/rows-inl.h"
#include "device/cpu/sampling/candidates-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

// Built by attention/attention.cpp and matmul/matmul.cpp.
void run_on_cpu(const Attention& kernel, KernelContext& context);
void run_on_cpu(const SelfAttention& kernel, KernelContext& context);
void run_on_cpu(const SelfAttentionGradient& kernel, KernelContext& context);
void run_on_cpu(const Matmul& kernel, KernelContext& context);

void run_kernel(const Kernel& kernel, KernelContext& context) {
  std::visit([&](const auto& chosen) { run_on_cpu(chosen, context); }, kernel);
}

template <WeightFormat Format>
FormatKernels kernels_of_format() {
  // Declared here, so that a format needs no list beside weight_formats. Its file defines it.
  FormatKernels format_kernels(FormatTag<Format>);
  return format_kernels({});
}

template <size_t... Index>
constexpr auto list_formats(std::index_sequence<Index...> /*all*/) {
  return std::array{&kernels_of_format<static_cast<WeightFormat>(Index)>...};
}

FormatKernels find_format(WeightFormat format) {
  static constexpr auto formats = list_formats(std::make_index_sequence<weight_formats.size()>());
  return formats.at(static_cast<size_t>(format))();
}

constexpr CpuKernels kernels{run_kernel, find_format};

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardlm {

const CpuKernels* find_cpu_kernels(Isa isa) {
  // In the order of Isa: the targets that can run a build, and that build.
  constexpr std::array<std::pair<int64_t, const CpuKernels*>, 4> builds{{
      {~int64_t{0}, &HWY_STATIC_DISPATCH(kernels)},
      {HWY_AVX2, HWY_CHOOSE_AVX2(kernels)},
      {HWY_AVX3, HWY_CHOOSE_AVX3(kernels)},
      // One build serves both makers' AVX-512 BF16, so that their processors give the same bits.
      {HWY_AVX3_ZEN4 | HWY_AVX3_SPR, HWY_CHOOSE_AVX3_ZEN4(kernels)},
  }};
  const auto [targets, build] = builds.at(static_cast<size_t>(isa));
  return (hwy::SupportedTargets() & targets) != 0 ? build : nullptr;
}

}  // namespace shardlm
#endif
