# cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=PREFIX builds them against an install.
cmake_minimum_required(VERSION 3.24)
project(shardlm_examples LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(shardlm 0.1 REQUIRED)
endif()

foreach(example generation_loop fine_tune)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE shardlm::shardlm)
endforeach()
