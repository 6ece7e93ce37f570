find_package(nlohmann_json REQUIRED)
find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
include(${PROJECT_SOURCE_DIR}/cmake/bridge.cmake)
shardlm_layer(formats PUBLIC shardlm_base nlohmann_json::nlohmann_json
                      PRIVATE CURL::libcurl OpenSSL::Crypto shardlm_bridge)
# Otherwise the search for a block's step is not vectorized. No result changes.
set_source_files_properties(gguf/quantize.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
