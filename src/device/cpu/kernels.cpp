// Builds the small operations for each instruction set, and finds any kernel's build.
//
// Highway includes such a file again for each set, and parsing Highway costs more than most
// operations do, so they share this one. A *-inl.h file that only one file includes has no guard.
#include <sys/auxv.h>

#include <array>
#include <utility>
#include <variant>

#include "device/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/kernels.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/activation/activation-inl.h"
#include "device/cpu/delta_rule/convolution-inl.h"
#include "device/cpu/delta_rule/delta_rule-inl.h"
#include "device/cpu/delta_rule/scan-inl.h"
#include "device/cpu/elementwise/elementwise-inl.h"
#include "device/cpu/experts/weigh_rows-inl.h"
#include "device/cpu/history/history-inl.h"
#include "device/cpu/loss/cross_entropy-inl.h"
#include "device/cpu/norm/norm-inl.h"
#include "device/cpu/optimizer/optimizer-inl.h"
#include "device/cpu/rope/rope-inl.h"
#include "device/cpu/rows/rows-inl.h"
#include "device/cpu/sampling/candidates-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

// Built by attention/attention.cpp, formats/ and matmul/matmul.cpp.
void run_on_cpu(const Attention& kernel, KernelContext& context);
void run_on_cpu(const ChooseGroups& kernel, KernelContext& context);
void run_on_cpu(const SelfAttention& kernel, KernelContext& context);
void run_on_cpu(const SelfAttentionGradient& kernel, KernelContext& context);
void run_on_cpu(const RoundInput& kernel, KernelContext& context);
void run_on_cpu(const TransposeWeights& kernel, KernelContext& context);
void run_on_cpu(const Matmul& kernel, KernelContext& context);
void run_on_cpu(const GridMatmul& kernel, KernelContext& context);

void run_kernel(const Kernel& kernel, KernelContext& context) {
  std::visit([&](const auto& chosen) { run_on_cpu(chosen, context); }, kernel);
}

template <WeightFormat Format>
FormatKernels kernels_of_format(bool has_dots) {
  // Declared here, so that a format needs no list beside weight_formats. Its file defines it.
  FormatKernels format_kernels(FormatTag<Format>, bool);
  return format_kernels({}, has_dots);
}

template <size_t... Index>
constexpr auto list_formats(std::index_sequence<Index...> /*all*/) {
  return std::array{&kernels_of_format<static_cast<WeightFormat>(Index)>...};
}

template <bool Dots>
FormatKernels find_format(WeightFormat format) {
  static constexpr auto formats = list_formats(std::make_index_sequence<weight_formats.size()>());
  return formats.at(static_cast<size_t>(format))(Dots);
}

constexpr CpuKernels kernels{run_kernel, find_format<false>};
constexpr CpuKernels kernels_with_dots{run_kernel, find_format<true>};

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardlm {

namespace {

// For an instruction set that adds dot products of bytes to one of Highway's targets.
bool has_own_dots(Isa isa) {
#if HWY_ARCH_X86
  return (isa == Isa::avxvnni && __builtin_cpu_supports("avxvnni")) ||
         (isa == Isa::avx512vnni && __builtin_cpu_supports("avx512vnni"));
#else
  return isa == Isa::neondot && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
}

}  // namespace

const CpuKernels* find_cpu_kernels(Isa isa) {
  struct Build {
    // Those that can run it.
    int64_t targets;
    const CpuKernels* kernels;
    bool adds_dots = false;
  };
  // In the order of Isa.
  constexpr std::array<Build, 7> builds{{
      {~int64_t{0}, &HWY_STATIC_DISPATCH(kernels)},
      {~int64_t{0}, &HWY_STATIC_DISPATCH(kernels_with_dots), true},
      {HWY_AVX2, HWY_CHOOSE_AVX2(kernels)},
      {HWY_AVX2, HWY_CHOOSE_AVX2(kernels_with_dots), true},
      {HWY_AVX3, HWY_CHOOSE_AVX3(kernels)},
      {HWY_AVX3, HWY_CHOOSE_AVX3(kernels_with_dots), true},
      // One build serves both makers' AVX-512 BF16, so that their processors give the same bits.
      {HWY_AVX3_ZEN4 | HWY_AVX3_SPR, HWY_CHOOSE_AVX3_ZEN4(kernels_with_dots)},
  }};
  const Build& build = builds.at(static_cast<size_t>(isa));
  const bool runs = (hwy::SupportedTargets() & build.targets) != 0;
  return runs && (!build.adds_dots || has_own_dots(isa)) ? build.kernels : nullptr;
}

}  // namespace shardlm
#endif
