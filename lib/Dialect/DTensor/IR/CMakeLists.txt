dtensor_library(DTensorDialect
  DTensorAttrs.cpp
  DTensorDialect.cpp
  DTensorOps.cpp
  GraphFile.cpp
  Limits.cpp
  Locations.cpp
  TensorKinds.cpp
  LINK DTensorSharding)
