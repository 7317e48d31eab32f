dtensor_library(DTensorPipelines
  Pipelines.cpp
  Switches.cpp
  Targets.cpp
  LINK DTensorCollectiveTransforms DTensorComputeTransforms DTensorConversion
    DTensorExplain DTensorFlowTransforms DTensorImport DTensorTransforms)
