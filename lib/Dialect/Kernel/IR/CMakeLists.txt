dtensor_library(DTensorKernelDialect DispatchOp.cpp KernelOps.cpp)
