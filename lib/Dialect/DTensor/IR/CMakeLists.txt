dtensor_library(DTensorDialect
  DTensorAttrs.cpp
  DTensorDialect.cpp
  DTensorOps.cpp
  Locations.cpp
  TensorKinds.cpp
  LINK DTensorSharding)
