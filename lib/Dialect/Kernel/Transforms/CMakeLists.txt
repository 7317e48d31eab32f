dtensor_library(DTensorKernelTransforms
  Epilogue.cpp
  FuseEpilogues.cpp
  FuseRows.cpp
  GroupProducts.cpp
  OrderFloats.cpp
  Reordering.cpp
  RowGroup.cpp
  SinkScalars.cpp
  SortScatters.cpp
  LINK DTensorComputeTransforms DTensorKernelDialect)
