find_package(CLI11 REQUIRED)
find_library(EDIT_LIBRARY edit REQUIRED)

# The tests link everything but main().
shardlm_layer(cli EXCEPT ^main.cpp PUBLIC shardlm_remote shardlm_measure
  PRIVATE CLI11::CLI11 ${EDIT_LIBRARY})

# Parsing a command line needs no speed, and CLI11 is slow to optimize.
set_source_files_properties(command_line.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_executable(shardlm main.cpp)
target_link_libraries(shardlm PRIVATE shardlm_cli)
