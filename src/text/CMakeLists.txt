shardlm_layer(text PUBLIC shardlm_formats PRIVATE shardlm_bridge)
