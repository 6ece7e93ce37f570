# One test program, which every rank of a job runs in step.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(mpi_tests ${sources})
target_include_directories(mpi_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(mpi_tests PRIVATE shardlm_infer shardlm_train GTest::gtest GTest::gmock)
add_dependencies(unit_tests mpi_tests)

set(environment
  UCX_MEM_EVENTS=no
  UCX_TLS=self,sm
  OMPI_MCA_rmaps_base_oversubscribe=1
  PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
  # After a timeout, MPI's resources are left to it on purpose.
  ASAN_OPTIONS=detect_leaks=0:suppressions=${CMAKE_CURRENT_SOURCE_DIR}/asan_suppressions.txt)
foreach(ranks RANGE 1 8)
  set(filter *)
  if(ranks MATCHES "[4678]")
    set(filter Mpi/Shards.*)
  elseif(ranks EQUAL 5)
    set(filter -*/Speculation.*)
  elseif(ranks LESS 3)
    set(filter -*/TwoLevels:*/HostsInTurns)
  endif()
  add_test(NAME mpi_${ranks}
    COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks} $<TARGET_FILE:mpi_tests>
            --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(mpi_${ranks} PROPERTIES
    LABELS unit PROCESSORS ${ranks} ENVIRONMENT "${environment}")
endforeach()
