dtensor_library(DTensorDialect
  DTensorAttrs.cpp
  DTensorDialect.cpp
  DTensorOps.cpp
  GraphFile.cpp
  Limits.cpp
  Locations.cpp
  ReduceType.cpp
  TensorKinds.cpp
  LINK DTensorSharding)
