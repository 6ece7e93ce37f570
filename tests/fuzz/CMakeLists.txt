add_executable(fuzz_tests fuzz_test.cpp mutator.cpp file_targets.cpp gguf_target.cpp
                          messages_target.cpp packed_data_target.cpp prompt_file_target.cpp
                          request_target.cpp responses_target.cpp)
target_include_directories(fuzz_tests PRIVATE ..)
target_link_libraries(fuzz_tests PRIVATE shardlm_serve shardlm_train GTest::gtest_main)
add_dependencies(unit_tests fuzz_tests)
add_test(NAME fuzz COMMAND fuzz_tests)
# Rewriting a file on disk would take far longer than parsing it.
set_tests_properties(fuzz PROPERTIES LABELS unit ENVIRONMENT TMPDIR=/dev/shm)
