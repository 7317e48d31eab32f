dtensor_library(DTensorComputeTransforms
  BufferizationModels.cpp
  Bufferize.cpp
  Buffers.cpp
  Decompose.cpp
  Fuse.cpp
  Generics.cpp
  PlanMemory.cpp
  ResolveSizes.cpp
  LINK DTensorTransforms)
