shardlm_layer(launch EXCEPT /preload/ PUBLIC shardlm_comm)

# process/mpiexec.cpp embeds this library. It runs inside mpiexec, which has no sanitizers.
add_library(shardlm_loopback MODULE process/preload/loopback.cpp)
target_link_libraries(shardlm_loopback PRIVATE shardlm_options)
target_compile_options(shardlm_loopback PRIVATE -fno-sanitize=all)
target_link_options(shardlm_loopback PRIVATE -fno-sanitize=all LINKER:--as-needed)
set_target_properties(shardlm_loopback PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR} SKIP_BUILD_RPATH ON)
add_dependencies(shardlm_launch shardlm_loopback)
set(loopback_library ${CMAKE_CURRENT_BINARY_DIR}/libshardlm_loopback.so)
set_source_files_properties(process/mpiexec.cpp PROPERTIES
  COMPILE_DEFINITIONS
    "SHARDLM_MPIEXEC=\"${MPIEXEC_EXECUTABLE}\";SHARDLM_LOOPBACK_LIBRARY=\"${loopback_library}\""
  OBJECT_DEPENDS ${loopback_library})

# The bridge's calls to the allocator go through process/fatal_errors.cpp.
foreach(function malloc calloc realloc posix_memalign)
  target_link_options(shardlm_launch INTERFACE
    LINKER:--wrap=${function},--undefined=__wrap_${function})
endforeach()
