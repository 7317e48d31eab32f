find_package(nlohmann_json 3.9 REQUIRED)

# The host transport, which needs nothing else of the runtime.
add_library(DTensorTransport STATIC
  Channel.cpp
  Communicator.cpp
  Exchange.cpp
  HostNccl.cpp
  Interfaces.cpp
  Network.cpp
  Peers.cpp
  Process.cpp
  Reduce.cpp
  Rendezvous.cpp
  SharedFile.cpp
  Sockets.cpp
  Waiting.cpp)
target_include_directories(DTensorTransport INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(DTensorTransport PUBLIC dtensor-cuda-headers)

add_subdirectory(CUDA)

# Unit tests and benchmarks link this, to reach what the library hides.
add_library(DTensorRuntimeInternals STATIC
  Agreement.cpp
  Attention.cpp
  BlockedProduct.cpp
  BufferChecker.cpp
  CpuFeatures.cpp
  CpuInstance.cpp
  Cuda.cpp
  CUDA/CudnnAttention.cpp
  CUDA/GpuAttention.cpp
  CUDA/GpuImports.cpp
  CUDA/GroupedMatmul.cpp
  CUDA/Libraries.cpp
  CUDA/Matmul.cpp
  CUDA/Queue.cpp
  CUDA/Replay.cpp
  Device.cpp
  DotProducts.cpp
  Gemm.cpp
  GpuInstance.cpp
  GuardedNccl.cpp
  Imports.cpp
  Instance.cpp
  Loan.cpp
  Manifest.cpp
  NcclCommunicators.cpp
  Observed.cpp
  Packing.cpp
  Panels.cpp
  Program.cpp
  ProgramFile.cpp
  Threads.cpp
  Workspace.cpp
  World.cpp)
target_include_directories(DTensorRuntimeInternals
  PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(DTensorRuntimeInternals PRIVATE
  DTENSOR_CUDA_ROOT="${DTENSOR_CUDA_ROOT}")
target_link_libraries(DTensorRuntimeInternals
  PUBLIC DTensorOwnKernels DTensorTransport
  PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

add_library(DTensorRuntime SHARED Probes.cpp Runtime.cpp)
target_link_libraries(DTensorRuntime PRIVATE DTensorRuntimeInternals)
target_link_options(DTensorRuntime PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/Exports.map)
