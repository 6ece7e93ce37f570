find_package(hwy REQUIRED)
shardlm_layer(device EXCEPT ^cuda/ PUBLIC shardlm_base PRIVATE hwy::hwy)

# Highway builds only the targets behind Isa, and the platform's baseline.
set(unused_targets SSSE3 SSE4 AVX3_DL AVX3_SPR AVX10_2 NEON NEON_BF16 SVE SVE2 SVE_256 SVE2_128)
list(TRANSFORM unused_targets PREPEND HWY_)
list(JOIN unused_targets | unused_targets)
file(GLOB simd_sources CONFIGURE_DEPENDS cpu/quantized/*.cpp cpu/recurrent/*.cpp cpu/training/*.cpp)
set_source_files_properties(cpu/simd_kernels.cpp ${simd_sources} PROPERTIES
  COMPILE_DEFINITIONS "HWY_DISABLED_TARGETS=(${unused_targets})")

add_subdirectory(cuda)
