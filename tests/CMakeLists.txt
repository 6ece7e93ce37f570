find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

add_custom_target(unit_tests)

# A test's own code takes far longer to optimize than to run.
add_compile_options(-O0)

# The kernel suite, less the list of devices that a program runs it on, and the host's own kernels.
file(GLOB suite_sources CONFIGURE_DEPENDS unit/device/*.cpp)
list(FILTER suite_sources EXCLUDE REGEX "/(devices|host_[a-z_]+)\\.cpp$")
add_library(kernel_suite OBJECT ${suite_sources})
target_include_directories(kernel_suite PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_options(kernel_suite PRIVATE $<IF:$<CONFIG:Sanitize>,-Og,-O1>)
target_link_libraries(kernel_suite PUBLIC shardlm_device GTest::gmock rapidcheck)

# shardlm_unit_tests(LAYER [lib...]) builds unit/LAYER/*.cpp as one test program.
function(shardlm_unit_tests layer)
  file(GLOB sources CONFIGURE_DEPENDS unit/${layer}/*.cpp)
  list(REMOVE_ITEM sources ${suite_sources})
  if(NOT sources)
    return()
  endif()
  add_executable(${layer}_tests ${sources})
  target_include_directories(${layer}_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${layer}_tests PRIVATE shardlm_${layer} GTest::gtest_main GTest::gmock
                                               rapidcheck ${ARGN})
  add_dependencies(unit_tests ${layer}_tests)
  add_test(NAME ${layer} COMMAND ${layer}_tests)
  set_tests_properties(${layer} PROPERTIES LABELS unit ENVIRONMENT RC_PARAMS=seed=1)
endfunction()

foreach(layer base formats text device comm model infer train runtime measure serve launch remote
    cli)
  shardlm_unit_tests(${layer})
endforeach()
target_link_libraries(device_tests PRIVATE kernel_suite)
add_subdirectory(api)
add_subdirectory(cuda)
add_subdirectory(fuzz)
add_subdirectory(mpi)

# Each file in tools/ is a program through which the Python tests reach a layer. NAME_tool.cpp
# links the layer NAME.
file(GLOB tools CONFIGURE_DEPENDS tools/*_tool.cpp)
foreach(source ${tools})
  cmake_path(GET source STEM tool)
  string(REGEX REPLACE "_tool$" "" layer ${tool})
  add_executable(${tool} ${source})
  target_link_libraries(${tool} PRIVATE shardlm_${layer})
endforeach()
