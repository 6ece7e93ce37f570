set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI 3.0 REQUIRED COMPONENTS CXX GLOBAL)

shardlm_layer(comm PUBLIC shardlm_device MPI::MPI_CXX)

if(SHARDLM_CUDA)
  find_library(NCCL_LIBRARY nccl REQUIRED)
  find_path(NCCL_INCLUDE_DIR nccl.h REQUIRED)
  set_source_files_properties(nccl_absent.cpp PROPERTIES HEADER_FILE_ONLY ON)
  # Only this file sees CUDA, so the others compile exactly as they do without it.
  set_source_files_properties(nccl_link.cpp PROPERTIES
    INCLUDE_DIRECTORIES "${NCCL_INCLUDE_DIR};${CUDAToolkit_INCLUDE_DIRS}")
  target_link_libraries(shardlm_comm INTERFACE ${NCCL_LIBRARY})
else()
  set_source_files_properties(nccl_link.cpp PROPERTIES HEADER_FILE_ONLY ON)
endif()
