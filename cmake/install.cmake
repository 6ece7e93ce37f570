# What `cmake --install` puts in a prefix: the program, the library, its headers and its package.

set(CMAKE_INSTALL_LIBDIR lib CACHE STRING "Where libraries go, within the prefix")
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# Libraries are looked for in the prefix, wherever it moves, and then where the build found them.
# The build tree has the same path, or CMake would pad it with entries that mean the current folder.
set(search_path $ORIGIN/../${CMAKE_INSTALL_LIBDIR} ${CMAKE_INSTALL_RPATH} ${CMAKE_BUILD_RPATH})
set_target_properties(shardlm shardlm_api PROPERTIES
  INSTALL_RPATH "${search_path}" INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)

install(TARGETS shardlm)
install(TARGETS shardlm_api EXPORT shardlm-targets FILE_SET HEADERS)
install(FILES LICENSE TYPE DOC)
install(DIRECTORY examples DESTINATION ${CMAKE_INSTALL_DATADIR}/shardlm)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/shardlm)
install(EXPORT shardlm-targets NAMESPACE shardlm:: DESTINATION ${package_dir})
configure_package_config_file(cmake/shardlm-config.cmake.in package/shardlm-config.cmake
  INSTALL_DESTINATION ${package_dir} PATH_VARS CMAKE_INSTALL_BINDIR)
write_basic_package_version_file(package/shardlm-config-version.cmake
  COMPATIBILITY SameMajorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_dir})
