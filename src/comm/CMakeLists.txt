set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI 3.0 REQUIRED COMPONENTS CXX GLOBAL)

shardlm_layer(comm PUBLIC shardlm_device MPI::MPI_CXX)
