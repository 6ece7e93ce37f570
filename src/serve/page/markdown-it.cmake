# Leaves markdown-it.js and its types in the build folder. Its build for browsers is one file that
# imports nothing, so the package is only unpacked, and none of its scripts runs.

find_program(SHARDLM_NPM npm REQUIRED)

block()
  set(version 15.2.2)
  set(folder ${CMAKE_CURRENT_BINARY_DIR})
  set(archive ${folder}/markdown-it-${version}.tgz)
  if(NOT EXISTS ${archive})
    execute_process(
      COMMAND ${SHARDLM_NPM} pack markdown-it@${version} --prefer-offline --no-update-notifier
              --loglevel error
      WORKING_DIRECTORY ${folder} OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
  endif()
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${folder})
  file(COPY_FILE ${folder}/package/dist/browser/markdown-it.esm.min.mjs ${folder}/markdown-it.js)
  file(COPY_FILE ${folder}/package/dist/markdown-it.d.mts ${folder}/markdown-it.d.ts)
endblock()
