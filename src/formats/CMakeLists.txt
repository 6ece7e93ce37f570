shardlm_layer(formats PUBLIC shardlm_base)
