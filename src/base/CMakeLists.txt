find_package(Threads REQUIRED)
shardlm_layer(base PUBLIC Threads::Threads)
