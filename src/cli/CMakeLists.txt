find_package(CLI11 REQUIRED)
# hwloc has no CMake package, and its pkg-config file asks for libxml2's headers.
find_path(HWLOC_INCLUDE_DIR hwloc.h REQUIRED)
find_library(HWLOC_LIBRARY hwloc REQUIRED)
find_library(EDIT_LIBRARY edit REQUIRED)

shardlm_layer(cli FOLDERS launch scaling PUBLIC shardlm_serve shardlm_train
  PRIVATE CLI11::CLI11 ${HWLOC_LIBRARY} ${EDIT_LIBRARY})
target_include_directories(shardlm_cli SYSTEM PRIVATE ${HWLOC_INCLUDE_DIR})
target_compile_definitions(shardlm_cli PUBLIC SHARDLM_VERSION="${PROJECT_VERSION}")

# mpi_launcher.cpp embeds this library. It runs inside mpiexec, which has no sanitizers.
add_library(shardlm_loopback MODULE launch/preload/loopback.cpp)
target_link_libraries(shardlm_loopback PRIVATE shardlm_options)
target_compile_options(shardlm_loopback PRIVATE -fno-sanitize=all)
target_link_options(shardlm_loopback PRIVATE -fno-sanitize=all LINKER:--as-needed)
set_target_properties(shardlm_loopback PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR} SKIP_BUILD_RPATH ON)
add_dependencies(shardlm_cli shardlm_loopback)
set(loopback_library ${CMAKE_CURRENT_BINARY_DIR}/libshardlm_loopback.so)
set_source_files_properties(launch/mpi_launcher.cpp PROPERTIES
  COMPILE_DEFINITIONS
    "SHARDLM_MPIEXEC=\"${MPIEXEC_EXECUTABLE}\";SHARDLM_LOOPBACK_LIBRARY=\"${loopback_library}\""
  OBJECT_DEPENDS ${loopback_library})

# The bridge's calls to the allocator go through last_resort.cpp.
foreach(function malloc calloc realloc posix_memalign)
  target_link_options(shardlm_cli INTERFACE
    LINKER:--wrap=${function},--undefined=__wrap_${function})
endforeach()

# Parsing a command line needs no speed, and CLI11 is slow to optimize.
set_source_files_properties(command_line.cpp PROPERTIES COMPILE_OPTIONS -O0)

# The tests link everything but main().
get_target_property(sources shardlm_cli SOURCES)
list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
set_target_properties(shardlm_cli PROPERTIES SOURCES "${sources}")
add_executable(shardlm main.cpp)
target_link_libraries(shardlm PRIVATE shardlm_cli)
