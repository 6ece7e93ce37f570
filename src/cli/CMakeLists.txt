find_package(CLI11 REQUIRED)
# hwloc has no CMake package, and its pkg-config file asks for libxml2's headers.
find_path(HWLOC_INCLUDE_DIR hwloc.h REQUIRED)
find_library(HWLOC_LIBRARY hwloc REQUIRED)
find_library(EDIT_LIBRARY edit REQUIRED)

# The tests link everything but main().
shardlm_layer(cli EXCEPT ^main.cpp PUBLIC shardlm_launch shardlm_serve shardlm_train
  PRIVATE CLI11::CLI11 ${HWLOC_LIBRARY} ${EDIT_LIBRARY})
target_include_directories(shardlm_cli SYSTEM PRIVATE ${HWLOC_INCLUDE_DIR})

# Parsing a command line needs no speed, and CLI11 is slow to optimize.
set_source_files_properties(command_line.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_executable(shardlm main.cpp)
target_link_libraries(shardlm PRIVATE shardlm_cli)
