include(${PROJECT_SOURCE_DIR}/cmake/bridge.cmake)
shardlm_layer(text PUBLIC shardlm_formats PRIVATE shardlm_bridge)
