shardlm_layer(text PUBLIC shardlm_base)
