dtensor_library(DTensorAnalysis
  BufferBounds.cpp
  Buffers.cpp
  CostModels.cpp
  LaunchTimes.cpp
  Shapes.cpp
  Sizes.cpp
  StrictVerifier.cpp
  LINK DTensorCollectiveDialect DTensorComputeDialect DTensorKernelDialect)
