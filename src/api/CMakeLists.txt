file(GLOB sources CONFIGURE_DEPENDS *.cpp)
file(GLOB headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/shardlm/*.h)

add_library(shardlm_api SHARED ${sources})
add_library(shardlm::shardlm ALIAS shardlm_api)
target_sources(shardlm_api PUBLIC
  FILE_SET HEADERS BASE_DIRS ${PROJECT_SOURCE_DIR}/include FILES ${headers})
target_compile_features(shardlm_api PUBLIC cxx_std_20)
target_link_libraries(shardlm_api PUBLIC MPI::MPI_CXX PRIVATE shardlm_runtime)

# Hidden visibility does not reach the Rust crates, nor the standard library's templates.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(shardlm_api PRIVATE LINKER:--version-script=${exports} LINKER:--no-undefined)
# The library finds what it needs by itself when it is loaded, but a caller's linker may not.
target_link_options(shardlm_api INTERFACE LINKER:--allow-shlib-undefined)
# A struct that grows keeps callers' source valid, but not their binaries.
set_target_properties(shardlm_api PROPERTIES
  OUTPUT_NAME shardlm
  EXPORT_NAME shardlm
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
  LINK_DEPENDS ${exports})
