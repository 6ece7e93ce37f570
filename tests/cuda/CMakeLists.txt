if(SHARDLM_CUDA)
  add_executable(nccl_tests nccl_test.cpp)
  target_link_libraries(nccl_tests PRIVATE shardlm_comm CUDA::cudart_static GTest::gtest_main)
  add_test(NAME nccl COMMAND nccl_tests)
  return()
endif()

# The CUDA back end with the host in the GPU's place, under the kernel suite and under the engine.
set(back_end ${PROJECT_SOURCE_DIR}/src/device/cuda)
add_executable(cuda_on_host_tests
  ${back_end}/gpu_queue.cpp ${back_end}/matmul/matmul.cpp ${back_end}/transfers.cpp
  ${back_end}/matmul/widened.cpp ${back_end}/workspace.cpp coded_kernels.cpp
  deferred_device.cpp devices.cpp fibers.cpp host_stream.cpp kernels.cpp primitives.cpp
  layer_kernels.cpp more_kernels.cpp engine_test.cpp exchange_test.cpp layers_test.cpp
  serving_test.cpp speculation_test.cpp)
target_include_directories(cuda_on_host_tests BEFORE PRIVATE stand_in ..)
# Kernels view memory as whichever type suits each instruction.
set_source_files_properties(coded_kernels.cpp kernels.cpp layer_kernels.cpp more_kernels.cpp
  PROPERTIES COMPILE_OPTIONS "-O1;-fno-strict-aliasing")
# These two run for each lane of each instruction, and hold nothing of the product.
set_source_files_properties(fibers.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
set_source_files_properties(primitives.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-strict-aliasing")
target_link_libraries(cuda_on_host_tests PRIVATE kernel_suite shardlm_train GTest::gtest_main
                                                 GTest::gmock)
add_dependencies(unit_tests cuda_on_host_tests)
add_test(NAME cuda_on_host COMMAND cuda_on_host_tests)
set_tests_properties(cuda_on_host PROPERTIES LABELS unit)
