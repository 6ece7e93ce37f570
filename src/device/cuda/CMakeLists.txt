target_sources(shardlm_device PRIVATE absent.cpp)
