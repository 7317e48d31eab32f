dtensor_library(DTensorExplain
  CountUnoptimized.cpp
  EmitRemarks.cpp
  Footprint.cpp
  PrepareRemarks.cpp
  LINK DTensorComputeTransforms)
