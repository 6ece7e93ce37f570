find_package(OpenSSL REQUIRED COMPONENTS Crypto)

add_subdirectory(page)
shardlm_layer(serve EXCEPT ^page/ PUBLIC shardlm_runtime PRIVATE shardlm_page OpenSSL::Crypto)
target_include_directories(shardlm_serve SYSTEM PRIVATE ${BOOST_INCLUDE_DIR})
