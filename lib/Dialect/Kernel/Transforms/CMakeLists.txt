dtensor_library(DTensorKernelTransforms
  Epilogue.cpp
  FuseEpilogues.cpp
  FuseRows.cpp
  OrderFloats.cpp
  RowGroup.cpp
  SinkScalars.cpp
  SortScatters.cpp
  LINK DTensorComputeTransforms DTensorKernelDialect)
