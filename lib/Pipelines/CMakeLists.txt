dtensor_library(DTensorPipelines
  Pipelines.cpp
  Switches.cpp
  Targets.cpp
  LINK DTensorCollectiveTransforms DTensorConversion DTensorExplain DTensorImport
    DTensorTransforms)
