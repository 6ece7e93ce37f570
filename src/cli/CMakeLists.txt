shardlm_layer(cli PUBLIC shardlm_infer)
