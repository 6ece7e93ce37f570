shardlm_layer(comm PUBLIC shardlm_device)
