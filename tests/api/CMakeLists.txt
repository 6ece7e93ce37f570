# It sees only what a caller does. tests/python/inference/test_library.py gives it a model and starts its ranks.
add_executable(api_tests api_test.cpp)
target_link_libraries(api_tests PRIVATE shardlm::shardlm GTest::gtest GTest::gmock)
