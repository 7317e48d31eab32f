dtensor_library(DTensorComputeDialect ComputeOps.cpp LibraryOps.cpp
  LINK DTensorDialect)
