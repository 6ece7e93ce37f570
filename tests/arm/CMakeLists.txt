# The kernels and their tests alone, which `./dev test-arm` cross-compiles.
cmake_minimum_required(VERSION 3.28)
project(shardlm_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../..)
set(PROJECT_SOURCE_DIR ${root})

include(${root}/cmake/layers.cmake)
add_subdirectory(${root}/src/base base)
add_subdirectory(${root}/src/device device)

find_package(GTest REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS ${root}/tests/unit/device/*.cpp)
add_executable(device_tests ${sources})
target_include_directories(device_tests PRIVATE ${root}/tests)
target_compile_options(device_tests PRIVATE -O1)
target_link_libraries(device_tests PRIVATE shardlm_device GTest::gtest_main GTest::gmock)
