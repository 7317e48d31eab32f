dtensor_library(DTensorFlowTransforms
  BufferizationModel.cpp
  Inline.cpp
  Loops.cpp
  Outline.cpp
  LINK DTensorDialectUtils)
