find_package(CLI11 REQUIRED)
# hwloc has no CMake package, and its pkg-config file asks for libxml2's headers.
find_path(HWLOC_INCLUDE_DIR hwloc.h REQUIRED)
find_library(HWLOC_LIBRARY hwloc REQUIRED)
find_library(EDIT_LIBRARY edit REQUIRED)

shardlm_layer(cli FOLDERS launch scaling PUBLIC shardlm_serve shardlm_train
  PRIVATE CLI11::CLI11 ${HWLOC_LIBRARY} ${EDIT_LIBRARY})
target_include_directories(shardlm_cli SYSTEM PRIVATE ${HWLOC_INCLUDE_DIR})
target_compile_definitions(shardlm_cli PUBLIC SHARDLM_VERSION="${PROJECT_VERSION}")
set_source_files_properties(launch/mpi_launcher.cpp PROPERTIES
  COMPILE_DEFINITIONS SHARDLM_MPIEXEC="${MPIEXEC_EXECUTABLE}")
# Parsing a command line needs no speed, and CLI11 is slow to optimize.
set_source_files_properties(command_line.cpp PROPERTIES COMPILE_OPTIONS -O0)

# The tests link everything but main().
get_target_property(sources shardlm_cli SOURCES)
list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
set_target_properties(shardlm_cli PROPERTIES SOURCES "${sources}")
add_executable(shardlm main.cpp)
target_link_libraries(shardlm PRIVATE shardlm_cli)
