add_executable(dtensor-run
  dtensor-run.cpp
  Files.cpp
  Gpu.cpp
  Inputs.cpp
  Launch.cpp
  Npy.cpp
  Results.cpp
  Safetensors.cpp
  Signature.cpp
  Step.cpp
  Tensor.cpp
  TensorFile.cpp)
target_link_libraries(dtensor-run PRIVATE DTensorRuntime DTensorSharding dtensor-cuda-headers)
# For the runtime's header-only number formats and handles.
target_include_directories(dtensor-run PRIVATE ${PROJECT_SOURCE_DIR}/lib/Runtime)
target_compile_options(dtensor-run PRIVATE $<$<CONFIG:Release>:-O1>)
