shardlm_layer(model PUBLIC shardlm_formats shardlm_text shardlm_device)
# At -O2 the product that merges an adapter is not vectorized.
set_source_files_properties(adapters/adapted_matrix.cpp PROPERTIES COMPILE_OPTIONS -O3)
