dtensor_library(DTensorComputeTransforms
  AliasResults.cpp
  BucketSlots.cpp
  BufferizationModels.cpp
  Bufferize.cpp
  Decompose.cpp
  DecomposeAttention.cpp
  FoldTransposes.cpp
  Fuse.cpp
  IndexAnalysis.cpp
  LowerConvolutions.cpp
  Indexing/FuseGathers.cpp
  Indexing/Permutations.cpp
  Indexing/RunningCounts.cpp
  Indexing/ShrinkScatters.cpp
  Indexing/SimplifyIndexing.cpp
  Indexing/SortByCounting.cpp
  NarrowResults.cpp
  Overwriting.cpp
  PlanMemory.cpp
  PrepareUpdates.cpp
  RecognizeMasks.cpp
  ReleaseSaved.cpp
  ResolveSizes.cpp
  SumsOfMatmuls.cpp
  LINK DTensorDialectUtils)
target_include_directories(DTensorComputeTransforms PRIVATE .)
