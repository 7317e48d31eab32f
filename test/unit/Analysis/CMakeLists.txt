dtensor_unit_test(AnalysisTests LaunchTimesTest.cpp LINK DTensorAnalysis)
target_compile_definitions(AnalysisTests PRIVATE
  TIMED_LAUNCHES="${CMAKE_CURRENT_SOURCE_DIR}/launches_of_8ea0c96.csv")
