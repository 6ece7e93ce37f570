// Picks among the builds that Highway makes of a function.
#pragma once

#include <array>
#include <cstddef>

// The build of `function` for an Isa that find_simd_kernels accepts.
#define SHARDLM_BUILT_FOR(isa, function)                                                    \
  std::array<decltype(&HWY_STATIC_DISPATCH(function)), 4>{                                  \
      &HWY_STATIC_DISPATCH(function), HWY_CHOOSE_AVX2(function), HWY_CHOOSE_AVX3(function), \
      HWY_CHOOSE_AVX3_ZEN4(function)}[static_cast<size_t>(isa)]
