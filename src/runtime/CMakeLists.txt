# hwloc has no CMake package, and its pkg-config file asks for libxml2's headers.
find_path(HWLOC_INCLUDE_DIR hwloc.h REQUIRED)
find_library(HWLOC_LIBRARY hwloc REQUIRED)

shardlm_layer(runtime PUBLIC shardlm_infer shardlm_train PRIVATE ${HWLOC_LIBRARY})
target_include_directories(shardlm_runtime SYSTEM PRIVATE ${HWLOC_INCLUDE_DIR})
