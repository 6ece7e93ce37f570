find_package(nlohmann_json REQUIRED)
find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
shardlm_layer(formats PUBLIC shardlm_base nlohmann_json::nlohmann_json
                      PRIVATE CURL::libcurl OpenSSL::Crypto)
