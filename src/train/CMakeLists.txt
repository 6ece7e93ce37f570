shardlm_layer(train PUBLIC shardlm_model shardlm_comm shardlm_text)
