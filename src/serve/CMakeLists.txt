# The package of Boost's headers has no CMake files.
find_path(BOOST_INCLUDE_DIR boost/beast.hpp REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

shardlm_layer(serve FOLDERS http openai page PUBLIC shardlm_infer PRIVATE OpenSSL::Crypto)
file(GLOB http_sources CONFIGURE_DEPENDS http/*.cpp)
set_source_files_properties(${http_sources} PROPERTIES INCLUDE_DIRECTORIES ${BOOST_INCLUDE_DIR})
