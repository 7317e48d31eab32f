dtensor_library(DTensorComputeTransforms
  BufferizationModels.cpp
  Bufferize.cpp
  Buffers.cpp
  Decompose.cpp
  DecomposeAttention.cpp
  FoldTransposes.cpp
  Fuse.cpp
  Generics.cpp
  PlanMemory.cpp
  ResolveSizes.cpp
  TileGroups.cpp
  LINK DTensorTransforms)
