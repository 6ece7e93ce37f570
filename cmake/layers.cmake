# How a folder of src/ becomes a library.

add_library(shardlm_options INTERFACE)
target_include_directories(shardlm_options INTERFACE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(shardlm_options INTERFACE SHARDLM_VERSION="${PROJECT_VERSION}")
# A fused multiply-add that the compiler chose would round differently from one loop to the next.
target_compile_options(shardlm_options INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off -Wall -Wextra -Wshadow -Wno-missing-field-initializers>)
if(CMAKE_UNITY_BUILD)
  # GCC takes every .cpp file of a unity build for a header, and faults its private types.
  target_compile_options(shardlm_options INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wno-subobject-linkage>)
endif()

# shardlm_layer(NAME [EXCEPT regex] [PUBLIC lib...] [PRIVATE lib...]) builds shardlm_NAME from the
# .cpp files in and below the current folder, but for those whose path matches the regex.
function(shardlm_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "EXCEPT" "PUBLIC;PRIVATE")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
  if(layer_EXCEPT)
    list(FILTER sources EXCLUDE REGEX ${layer_EXCEPT})
  endif()
  add_library(shardlm_${name} STATIC ${sources})
  target_link_libraries(shardlm_${name}
    PUBLIC shardlm_options ${layer_PUBLIC}
    PRIVATE ${layer_PRIVATE})
endfunction()
