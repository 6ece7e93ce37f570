shardlm_layer(infer PUBLIC shardlm_model shardlm_comm shardlm_text)
