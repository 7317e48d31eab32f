dtensor_library(DTensorTransforms
  PieceBuilder.cpp
  StripPlan.cpp
  LINK DTensorCollectiveDialect DTensorComputeDialect)
