dtensor_unit_test(TransportTests CollectivesTest.cpp ReduceTest.cpp SocketsTest.cpp
  WorldTest.cpp LINK DTensorRuntimeInternals)
dtensor_unit_test(GemmTests GemmTest.cpp ThreadsTest.cpp LINK DTensorRuntimeInternals)
dtensor_unit_test(AttentionTests AttentionTest.cpp LINK DTensorRuntimeInternals)

find_package(nlohmann_json 3.9 REQUIRED)
add_library(BlankProgram MODULE BlankProgram.c)
set_target_properties(BlankProgram PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
dtensor_unit_test(ProgramTests ProgramTest.cpp
  LINK DTensorRuntime dtensor-cuda-headers nlohmann_json::nlohmann_json)
target_compile_definitions(ProgramTests PRIVATE
  BLANK_PROGRAM="$<TARGET_FILE:BlankProgram>")
add_dependencies(ProgramTests BlankProgram)

dtensor_unit_test(GpuProgramTests GpuFailureTest.cpp GpuProgramTest.cpp ReplayTest.cpp
  LINK DTensorRuntime CudaDouble dtensor-cuda-headers nlohmann_json::nlohmann_json)
target_compile_definitions(GpuProgramTests PRIVATE
  BLANK_PROGRAM="$<TARGET_FILE:BlankProgram>"
  CUDA_DOUBLE="$<TARGET_FILE_DIR:CudaDouble>/cuda-double")
add_dependencies(GpuProgramTests BlankProgram)

dtensor_unit_test(GpuLibraryTests GpuAttentionTest.cpp GpuMatmulTest.cpp
  LINK DTensorRuntimeInternals CudaDouble)
target_compile_definitions(GpuLibraryTests PRIVATE
  CUDA_DOUBLE="$<TARGET_FILE_DIR:CudaDouble>/cuda-double:$<TARGET_FILE_DIR:DTensorCudnn>")

dtensor_unit_test(CudaDoubleTests CudaDoubleTest.cpp LINK CudaDouble dtensor-cuda-headers)

add_subdirectory(Races)
