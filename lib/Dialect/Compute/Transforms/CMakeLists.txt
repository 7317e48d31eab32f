dtensor_library(DTensorComputeTransforms
  AliasResults.cpp
  BufferBounds.cpp
  BufferizationModels.cpp
  Bufferize.cpp
  Buffers.cpp
  Decompose.cpp
  DecomposeAttention.cpp
  FoldTransposes.cpp
  Fuse.cpp
  Generics.cpp
  Overwriting.cpp
  PlanMemory.cpp
  PrepareUpdates.cpp
  ReleaseSaved.cpp
  ResolveSizes.cpp
  SumsOfProducts.cpp
  LINK DTensorTransforms)
