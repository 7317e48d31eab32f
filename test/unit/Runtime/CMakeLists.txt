include_directories(.)

dtensor_unit_test(TransportTests Transport/CollectivesTest.cpp Transport/ReduceTest.cpp Transport/SocketsTest.cpp
  Core/WorldTest.cpp LINK DTensorRuntimeInternals)
dtensor_unit_test(GemmTests CPU/GemmTest.cpp CPU/ThreadsTest.cpp LINK DTensorRuntimeInternals)
dtensor_unit_test(AttentionTests CPU/AttentionTest.cpp LINK DTensorRuntimeInternals)

find_package(nlohmann_json 3.9 REQUIRED)
add_library(BlankProgram MODULE Helpers/BlankProgram.c)
set_target_properties(BlankProgram PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
dtensor_unit_test(ProgramTests Core/ProgramTest.cpp
  LINK DTensorRuntime dtensor-cuda-headers nlohmann_json::nlohmann_json)
target_compile_definitions(ProgramTests PRIVATE
  BLANK_PROGRAM="$<TARGET_FILE:BlankProgram>")
add_dependencies(ProgramTests BlankProgram)

dtensor_unit_test(ReplicasTests Core/ReplicasTest.cpp
  LINK DTensorRuntime DTensorRuntimeInternals nlohmann_json::nlohmann_json)
target_compile_definitions(ReplicasTests PRIVATE
  BLANK_PROGRAM="$<TARGET_FILE:BlankProgram>")
add_dependencies(ReplicasTests BlankProgram)

dtensor_unit_test(GpuProgramTests CUDA/GpuFailureTest.cpp CUDA/GpuProgramTest.cpp CUDA/PeersTest.cpp
  CUDA/RegionsTest.cpp CUDA/ReplayTest.cpp
  LINK DTensorRuntime CudaDouble dtensor-cuda-headers nlohmann_json::nlohmann_json)
target_compile_definitions(GpuProgramTests PRIVATE
  BLANK_PROGRAM="$<TARGET_FILE:BlankProgram>"
  CUDA_DOUBLE="$<TARGET_FILE_DIR:CudaDouble>/cuda-double")
add_dependencies(GpuProgramTests BlankProgram)

dtensor_unit_test(GpuLibraryTests CUDA/GpuAttentionTest.cpp CUDA/GpuMatmulTest.cpp
  LINK DTensorRuntimeInternals CudaDouble)
target_compile_definitions(GpuLibraryTests PRIVATE
  CUDA_DOUBLE="$<TARGET_FILE_DIR:CudaDouble>/cuda-double:$<TARGET_FILE_DIR:DTensorCudnn>")

dtensor_unit_test(CudaDoubleTests CUDA/CudaDoublePeersTest.cpp CUDA/CudaDoubleTest.cpp
  LINK CudaDouble dtensor-cuda-headers)

add_subdirectory(Races)
