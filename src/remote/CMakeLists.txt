shardlm_layer(remote PUBLIC shardlm_launch shardlm_serve)
target_include_directories(shardlm_remote SYSTEM PRIVATE ${BOOST_INCLUDE_DIR})
