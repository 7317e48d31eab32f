//===- GpuImports.h - The calls that a GPU program may make -----*- C++ -*-===//
//
// Each goes to the queue of the program that this thread is running.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_GPUIMPORTS_H
#define DTENSOR_LIB_RUNTIME_CUDA_GPUIMPORTS_H

#include <string>

namespace dtensor::runtime {

/// Null if `name` is not one of them.
void *findQueuedImport(const std::string &name);

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_GPUIMPORTS_H
