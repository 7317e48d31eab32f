add_executable(benchmark-transport EXCLUDE_FROM_ALL transport.cpp)
target_link_libraries(benchmark-transport PRIVATE DTensorRuntimeInternals)

# Only where the libraries that it compares with are installed.
find_library(DTENSOR_OPENBLAS_LIBRARY openblas)
find_library(DTENSOR_DNNL_LIBRARY dnnl)
if(DTENSOR_OPENBLAS_LIBRARY AND DTENSOR_DNNL_LIBRARY)
  add_executable(benchmark-gemm EXCLUDE_FROM_ALL gemm.cpp)
  target_link_libraries(benchmark-gemm PRIVATE DTensorRuntimeInternals
    ${DTENSOR_OPENBLAS_LIBRARY} ${DTENSOR_DNNL_LIBRARY})
endif()
