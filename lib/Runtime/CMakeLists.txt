find_package(nlohmann_json 3.9 REQUIRED)

# The host transport, which needs nothing else of the runtime.
add_library(DTensorTransport STATIC
  Support/Process.cpp
  Transport/Bootstrap.cpp
  Transport/Channel.cpp
  Transport/Communicator.cpp
  Transport/Exchange.cpp
  Transport/HostNccl.cpp
  Transport/Interfaces.cpp
  Transport/Network.cpp
  Transport/Peers.cpp
  Transport/Reduce.cpp
  Transport/SharedFile.cpp
  Transport/Sockets.cpp
  Transport/Waiting.cpp)
target_include_directories(DTensorTransport PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(DTensorTransport PUBLIC dtensor-cuda-headers)

add_subdirectory(CUDA)

# Unit tests and benchmarks link this, to reach what the library hides.
add_library(DTensorRuntimeInternals STATIC
  Observer.cpp
  Support/CpuFeatures.cpp
  Core/Agreement.cpp
  Core/BufferChecker.cpp
  Core/Instance.cpp
  Core/Manifest.cpp
  Core/Program.cpp
  Core/ProgramFile.cpp
  Core/Regions.cpp
  Core/Replicas.cpp
  Core/World.cpp
  CPU/Attention.cpp
  CPU/BlockedMatmul.cpp
  CPU/CpuImports.cpp
  CPU/CpuInstance.cpp
  CPU/CpuReplicas.cpp
  CPU/DotProducts.cpp
  CPU/Gemm.cpp
  CPU/Packing.cpp
  CPU/Panels.cpp
  CPU/Threads.cpp
  CPU/Workspace.cpp
  CUDA/CommandGraph.cpp
  CUDA/Commands.cpp
  CUDA/Cuda.cpp
  CUDA/Device.cpp
  CUDA/GpuImports.cpp
  CUDA/GpuInstance.cpp
  CUDA/GpuReplicas.cpp
  CUDA/Libraries/Convolution.cpp
  CUDA/Libraries/CudnnAttention.cpp
  CUDA/Libraries/GpuAttention.cpp
  CUDA/Libraries/GroupedMatmul.cpp
  CUDA/Libraries/Libraries.cpp
  CUDA/Libraries/Matmul.cpp
  CUDA/Libraries/MatmulGroup.cpp
  CUDA/Libraries/RadixSort.cpp
  CUDA/Nccl/ExternalCommunicator.cpp
  CUDA/Nccl/GuardedNccl.cpp
  CUDA/Nccl/NcclCommunicators.cpp
  CUDA/Nccl/RegisteredMemory.cpp
  CUDA/Peers/Inboxes.cpp
  CUDA/Peers/PeerGroups.cpp
  CUDA/Peers/PeerProof.cpp
  CUDA/Peers/PeerWaits.cpp
  CUDA/Peers/Reach.cpp
  CUDA/Peers/RoundOrder.cpp
  CUDA/Queue.cpp
  CUDA/Replay.cpp)
target_include_directories(DTensorRuntimeInternals
  PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(DTensorRuntimeInternals PRIVATE
  DTENSOR_CUDA_ROOT="${DTENSOR_CUDA_ROOT}")
target_link_libraries(DTensorRuntimeInternals
  PUBLIC DTensorOwnKernels DTensorTransport
  PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

add_library(DTensorRuntime SHARED Runtime.cpp)
target_link_libraries(DTensorRuntime PRIVATE DTensorRuntimeInternals)
target_link_options(DTensorRuntime PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/Exports.map)
