# Builds bridge/ with Cargo, as the library shardlm_bridge. Every preset shares one build of it.

find_program(SHARDLM_CARGO cargo REQUIRED)
find_package(Threads REQUIRED)

block()
  set(source_dir ${PROJECT_SOURCE_DIR}/bridge)
  set(library ${PROJECT_BINARY_DIR}/libshardlm_bridge.a)
  set(target_dir "$ENV{CARGO_TARGET_DIR}")
  if(NOT target_dir)
    set(target_dir build/cargo)
  endif()
  cmake_path(ABSOLUTE_PATH target_dir BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
  file(GLOB sources CONFIGURE_DEPENDS ${source_dir}/src/*.rs)

  # Cargo leaves an up-to-date library untouched, so the copy's time stamp is what keeps it from
  # being run again.
  add_custom_command(
    OUTPUT ${library}
    COMMAND ${SHARDLM_CARGO} build --release --target-dir ${target_dir}
    COMMAND ${CMAKE_COMMAND} -E copy ${target_dir}/release/libshardlm_bridge.a ${library}
    DEPENDS ${source_dir}/Cargo.toml ${sources}
    WORKING_DIRECTORY ${source_dir}
    COMMENT "Building the crates for tokenizers, templates, grammars and data files"
    USES_TERMINAL VERBATIM)
  add_custom_target(shardlm_bridge_build DEPENDS ${library})

  add_library(shardlm_bridge STATIC IMPORTED GLOBAL)
  add_dependencies(shardlm_bridge shardlm_bridge_build)
  set_target_properties(shardlm_bridge PROPERTIES IMPORTED_LOCATION ${library})
  target_include_directories(shardlm_bridge INTERFACE ${source_dir})
  target_link_libraries(shardlm_bridge INTERFACE Threads::Threads ${CMAKE_DL_LIBS} m)
  # Most of the crates' code is for training tokenizers.
  target_link_options(shardlm_bridge INTERFACE LINKER:--gc-sections)
endblock()
