dtensor_library(DTensorConversion
  LowerToLLVM.cpp
  CPU/CpuMath.cpp
  CPU/EmitCpu.cpp
  CPU/KernelCaller.cpp
  CPU/SweepKernel.cpp
  CPU/VectorKernel.cpp
  CPU/Vectors.cpp
  Codegen/BodyTranslator.cpp
  Codegen/CodeBuilder.cpp
  Codegen/LongSums.cpp
  Codegen/LoopNest.cpp
  Codegen/NestBuilder.cpp
  Codegen/RowKernels.cpp
  Codegen/RowNest.cpp
  Codegen/Views.cpp
  GPU/AssembleKernels.cpp
  GPU/DeviceBuilder.cpp
  GPU/EmitGpu.cpp
  GPU/Launcher.cpp
  GPU/Matmuls.cpp
  GPU/NestKernel.cpp
  GPU/ReductionKernel.cpp
  GPU/RowsKernel.cpp
  GPU/ScanKernel.cpp
  GPU/ScatterKernel.cpp
  GPU/Streams.cpp
  GPU/TopKKernels.cpp
  GPU/Variants.cpp
  Outline/FusedMatmul.cpp
  Outline/HostBuilder.cpp
  Outline/KernelTable.cpp
  Outline/LaunchLog.cpp
  Outline/LaunchWork.cpp
  Outline/Matmul.cpp
  Program/GroupedMatmul.cpp
  Program/LibraryCalls.cpp
  Program/Manifest.cpp
  Program/Measure.cpp
  Program/Nccl.cpp
  Program/ProgramEmitter.cpp
  Program/Stages.cpp
  LINK DTensorKernelTransforms dtensor-cuda-headers)
target_include_directories(DTensorConversion PRIVATE .)
set_source_files_properties(GPU/AssembleKernels.cpp PROPERTIES
  COMPILE_DEFINITIONS DTENSOR_CUDA_ROOT="${DTENSOR_CUDA_ROOT}")
