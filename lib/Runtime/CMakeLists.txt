find_package(nlohmann_json 3.9 REQUIRED)

# Unit tests and benchmarks link this, to reach what the library hides.
add_library(DTensorRuntimeInternals STATIC
  Attention.cpp
  BlockedProduct.cpp
  Channel.cpp
  Communicator.cpp
  CpuInstance.cpp
  Cuda.cpp
  Device.cpp
  DotProducts.cpp
  Gemm.cpp
  GpuInstance.cpp
  HostNccl.cpp
  Imports.cpp
  Instance.cpp
  Loan.cpp
  Manifest.cpp
  NcclCommunicators.cpp
  Packing.cpp
  Panels.cpp
  Peers.cpp
  Program.cpp
  Reduce.cpp
  Replay.cpp
  SharedFile.cpp
  Threads.cpp
  Workspace.cpp
  World.cpp)
target_include_directories(DTensorRuntimeInternals
  INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(DTensorRuntimeInternals PRIVATE
  DTENSOR_CUDA_ROOT="${DTENSOR_CUDA_ROOT}")
target_link_libraries(DTensorRuntimeInternals
  PUBLIC dtensor-cuda-headers
  PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

add_library(DTensorRuntime SHARED Runtime.cpp)
target_link_libraries(DTensorRuntime PRIVATE DTensorRuntimeInternals)
target_link_options(DTensorRuntime PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/Exports.map)
