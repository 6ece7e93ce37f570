shardlm_layer(model FOLDERS families PUBLIC shardlm_formats shardlm_device)
# At -O2 the product that merges an adapter is not vectorized.
set_source_files_properties(adapter.cpp PROPERTIES COMPILE_OPTIONS -O3)
