find_package(hwy REQUIRED)
shardlm_layer(device EXCEPT ^cuda/ PUBLIC shardlm_base PRIVATE hwy::hwy)

# Highway builds only the targets behind Isa, and the platform's baseline.
set(unused_targets SSSE3 SSE4 AVX3_DL AVX3_SPR AVX10_2 NEON NEON_BF16 SVE SVE2 SVE_256 SVE2_128)
if(CMAKE_BUILD_TYPE STREQUAL Sanitize)
  # A sanitizer checks only the code that runs.
  file(STRINGS /proc/cpuinfo features REGEX "^flags" LIMIT_COUNT 1)
  foreach(need "avx2;AVX2" "avx512vl;AVX3" "avx512_bf16;AVX3_ZEN4")
    list(POP_FRONT need feature target)
    if(NOT features MATCHES " ${feature}")
      list(APPEND unused_targets ${target})
    endif()
  endforeach()
endif()
list(TRANSFORM unused_targets PREPEND HWY_)
list(JOIN unused_targets | unused_targets)
# The files that Highway includes again for each target. A definition keeps each out of unity builds.
file(GLOB format_sources CONFIGURE_DEPENDS cpu/formats/*.cpp)
set_source_files_properties(
  cpu/kernels.cpp cpu/attention/attention.cpp cpu/matmul/matmul.cpp cpu/matmul/product.cpp
  ${format_sources} PROPERTIES COMPILE_DEFINITIONS "HWY_DISABLED_TARGETS=(${unused_targets})")

add_subdirectory(cuda)
