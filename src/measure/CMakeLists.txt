shardlm_layer(measure PUBLIC shardlm_runtime)
