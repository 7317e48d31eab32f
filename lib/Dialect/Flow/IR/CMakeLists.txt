dtensor_library(DTensorFlowDialect FlowOps.cpp LINK DTensorDialect)
