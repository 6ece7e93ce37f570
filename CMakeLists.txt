cmake_minimum_required(VERSION 3.28)
project(shardlm VERSION 0.2.0 LANGUAGES CXX)

option(SHARDLM_CUDA "Build the CUDA back end" OFF)
option(SHARDLM_TESTS "Build the tests" OFF)
# Most of a source's time goes to templates that its neighbours need too.
option(CMAKE_UNITY_BUILD "Compile each layer and each test program as one file" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
# The layers go into the shared library too, which exports only what include/shardlm/ declares.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_UNITY_BUILD_RELOCATABLE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

if(SHARDLM_CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
  enable_language(CUDA)
  find_package(CUDAToolkit 13 REQUIRED)
endif()

include(cmake/layers.cmake)

# Each layer may use those before it.
foreach(layer base formats text device comm model infer train runtime measure serve launch remote
    api cli)
  add_subdirectory(src/${layer})
endforeach()

# Under the sanitizers, only these run for longer than they take to optimize.
foreach(layer base device comm infer)
  target_compile_options(shardlm_${layer} PRIVATE $<$<CONFIG:Sanitize>:-Og>)
endforeach()

include(cmake/install.cmake)

if(SHARDLM_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
endif()
