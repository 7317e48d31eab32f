dtensor_library(DTensorDialect
  ConstantAttrs.cpp
  DTensorAttrs.cpp
  DTensorDialect.cpp
  DTensorOps.cpp
  GraphFile.cpp
  Limits.cpp
  Locations.cpp
  ReduceType.cpp
  TensorKinds.cpp
  LINK DTensorSharding)
