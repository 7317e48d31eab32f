dtensor_library(DTensorPipelines
  Pipelines.cpp
  Targets.cpp
  LINK DTensorConversion DTensorTransforms)
