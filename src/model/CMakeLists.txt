shardlm_layer(model FOLDERS families PUBLIC shardlm_formats shardlm_device)
