if(NOT SHARDLM_CUDA)
  target_sources(shardlm_device PRIVATE absent.cpp)
  return()
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.cu)
list(FILTER sources EXCLUDE REGEX "/absent\\.cpp$")
# A library of its own, so that the rest of the layer compiles exactly as it does without CUDA.
add_library(shardlm_cuda STATIC ${sources})
# The small operations share one run of nvcc, and each other file has its own.
set_target_properties(shardlm_cuda PROPERTIES UNITY_BUILD_MODE GROUP)
list(FILTER sources INCLUDE REGEX "/cuda/(activation|loss|norm|optimizer|rope|rows|sampling)/[^/]+$")
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP small_operations)
# Relaxed constexpr lets kernels use std::array and std::min.
target_compile_options(shardlm_cuda PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers>)
# The runtime looks for the driver only when it is first called, so the program starts without one.
target_link_libraries(shardlm_cuda PRIVATE shardlm_base CUDA::cudart_static CUDA::cublasLt)
target_link_libraries(shardlm_device PRIVATE shardlm_cuda)
