dtensor_library(DTensorSharding
  Layout.cpp)
