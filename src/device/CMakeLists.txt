find_package(hwy REQUIRED)
shardlm_layer(device FOLDERS cpu PUBLIC shardlm_base PRIVATE hwy::hwy)
add_subdirectory(cuda)
