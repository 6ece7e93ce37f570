find_package(nlohmann_json REQUIRED)
shardlm_layer(formats PUBLIC shardlm_base nlohmann_json::nlohmann_json)
