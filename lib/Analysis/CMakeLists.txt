dtensor_library(DTensorAnalysis
  BufferBounds.cpp
  Buffers.cpp
  CostModels.cpp
  Flops.cpp
  LaunchTimes.cpp
  Shapes.cpp
  ShardBytes.cpp
  Sizes.cpp
  StrictVerifier.cpp
  LINK DTensorCollectiveDialect DTensorComputeDialect DTensorFlowDialect
    DTensorKernelDialect)
