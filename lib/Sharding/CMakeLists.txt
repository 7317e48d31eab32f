dtensor_library(DTensorSharding
  Checker.cpp
  CostModel.cpp
  Layout.cpp
  Planner.cpp
  Step.cpp)

# Unlike the passes, the planner's search spends its time in our own code.
target_compile_options(DTensorSharding PRIVATE $<$<CONFIG:Release>:-O2>)
