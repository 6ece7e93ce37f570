# How a folder of src/ becomes a library.

add_library(shardlm_options INTERFACE)
target_include_directories(shardlm_options INTERFACE ${PROJECT_SOURCE_DIR}/src)
# A fused multiply-add that the compiler chose would round differently from one loop to the next.
target_compile_options(shardlm_options INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off -Wall -Wextra -Wshadow -Wno-missing-field-initializers>)
if(CMAKE_UNITY_BUILD)
  # GCC takes every .cpp file of a unity build for a header, and faults its private types.
  target_compile_options(shardlm_options INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wno-subobject-linkage>)
endif()

# shardlm_layer(NAME [FOLDERS sub...] [PUBLIC lib...] [PRIVATE lib...]) builds shardlm_NAME from
# the .cpp files of the current folder and of the named folders below it.
function(shardlm_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "FOLDERS;PUBLIC;PRIVATE")
  list(TRANSFORM layer_FOLDERS APPEND /*.cpp)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp ${layer_FOLDERS})
  if(NOT sources)
    add_library(shardlm_${name} INTERFACE)
    target_link_libraries(shardlm_${name} INTERFACE shardlm_options ${layer_PUBLIC})
    return()
  endif()
  add_library(shardlm_${name} STATIC ${sources})
  target_link_libraries(shardlm_${name}
    PUBLIC shardlm_options ${layer_PUBLIC}
    PRIVATE ${layer_PRIVATE})
endfunction()
