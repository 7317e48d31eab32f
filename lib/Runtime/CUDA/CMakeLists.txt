# The runtime's own kernels, as an array in C. Other chips compile the PTX.
dtensor_nvcc(Kernels.fatbin Kernels/Kernels.cu --fatbin
  "-gencode=arch=compute_75,code=[compute_75,sm_80]"
  "-gencode=arch=compute_90,code=[compute_90,sm_90]")
add_custom_command(OUTPUT Kernels.c DEPENDS Kernels.fatbin
  COMMAND ${DTENSOR_BIN2C} --const --type longlong --name dtensorOwnKernels
    Kernels.fatbin > Kernels.c)
add_library(DTensorOwnKernels STATIC Kernels.c)

# The libraries that the runtime loads from its own folder.
add_library(DTensorCudnn MODULE Plugins/Cudnn.cpp)
target_include_directories(DTensorCudnn SYSTEM PRIVATE
  ${DTENSOR_CUDNN_FRONTEND_DIR} ${DTENSOR_CUDNN_INCLUDE_DIR})
target_compile_definitions(DTensorCudnn PRIVATE
  CUDNN_FRONTEND_SKIP_JSON_LIB NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING)
# The time goes into cuDNN itself, so more than -O1 only slows builds.
target_compile_options(DTensorCudnn PRIVATE $<$<CONFIG:Release>:-O1>)
target_link_libraries(DTensorCudnn PRIVATE dtensor-cuda-headers ${CMAKE_DL_LIBS})

set(flags -c -Xcompiler=-fPIC --expt-relaxed-constexpr -isystem ${DTENSOR_CUTLASS_DIR})
dtensor_nvcc(CutlassAmpere.o Plugins/CutlassAmpere.cu ${flags}
  "-gencode=arch=compute_80,code=[compute_80,sm_80]")
dtensor_nvcc(CutlassHopper.o Plugins/CutlassHopper.cu ${flags}
  -gencode=arch=compute_90a,code=sm_90a)
add_library(DTensorCutlass MODULE CutlassAmpere.o CutlassHopper.o)

# CUB picks its tuning by the chip that it is compiled for.
dtensor_nvcc(Cub.o Plugins/Cub.cu -c -Xcompiler=-fPIC -isystem ${DTENSOR_CUDA_ROOT}/include/cccl
  "-gencode=arch=compute_75,code=[compute_75,sm_80]" -gencode=arch=compute_90,code=sm_90)
add_library(DTensorCub MODULE Cub.o)

foreach(plugin DTensorCub DTensorCutlass)
  set_target_properties(${plugin} PROPERTIES LINKER_LANGUAGE CXX)
  target_link_libraries(${plugin} PRIVATE ${DTENSOR_STATIC_CUDART} ${CMAKE_DL_LIBS})
endforeach()
foreach(plugin DTensorCub DTensorCudnn DTensorCutlass)
  add_dependencies(${plugin} dtensor-wheel-headers)
  target_link_options(${plugin} PRIVATE LINKER:--no-undefined
    LINKER:--version-script=${PROJECT_SOURCE_DIR}/lib/Runtime/Exports.map)
endforeach()
