# The runtime finds it under NCCL's name. PyTorch's real NCCL is in the same process.
add_library(benchmark-lone-nccl MODULE lone_nccl.cpp)
target_link_libraries(benchmark-lone-nccl PRIVATE dtensor-cuda-headers)
target_link_options(benchmark-lone-nccl PRIVATE LINKER:-Bsymbolic)
set_target_properties(benchmark-lone-nccl PROPERTIES OUTPUT_NAME nccl SUFFIX .so.2
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/lone-nccl)

# Only where the libraries that they compare with are installed.
find_library(DTENSOR_MPI_LIBRARY mpi)
find_path(DTENSOR_MPI_INCLUDE_DIR mpi.h PATH_SUFFIXES openmpi)
if(DTENSOR_MPI_LIBRARY AND DTENSOR_MPI_INCLUDE_DIR)
  add_library(benchmark-transport MODULE EXCLUDE_FROM_ALL transport.cpp)
  target_include_directories(benchmark-transport SYSTEM PRIVATE ${DTENSOR_MPI_INCLUDE_DIR})
  target_link_libraries(benchmark-transport PRIVATE DTensorTransport ${DTENSOR_MPI_LIBRARY})
endif()

find_library(DTENSOR_OPENBLAS_LIBRARY openblas)
find_package(dnnl 3 CONFIG QUIET)
if(DTENSOR_OPENBLAS_LIBRARY AND dnnl_FOUND)
  add_executable(benchmark-gemm EXCLUDE_FROM_ALL gemm.cpp)
  target_link_libraries(benchmark-gemm PRIVATE DTensorRuntimeInternals
    ${DTENSOR_OPENBLAS_LIBRARY} DNNL::dnnl)
endif()
