dtensor_library(DTensorPipelines
  Pipelines.cpp
  LINK DTensorTransforms)
