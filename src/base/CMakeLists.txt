find_package(fmt REQUIRED)
find_package(Threads REQUIRED)
# std::format would be compiled anew in every file that uses it, at several seconds each.
shardlm_layer(base PUBLIC fmt::fmt Threads::Threads)
# The package of Boost's headers has no CMake files.
find_path(BOOST_INCLUDE_DIR boost/beast.hpp REQUIRED)
target_include_directories(shardlm_base SYSTEM PRIVATE ${BOOST_INCLUDE_DIR})
# At -O2 widening goes one element at a time.
set_source_files_properties(dtype.cpp PROPERTIES COMPILE_OPTIONS -O3)
