//===- GpuAttention.h - Attention on a GPU ----------------------*- C++ -*-===//
//
// cuDNN computes it where it can, and the runtime's own kernels the rest.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_GPUATTENTION_H
#define DTENSOR_LIB_RUNTIME_CUDA_GPUATTENTION_H

#include "CUDA/Queue.h"

namespace dtensor::runtime {

void attend(Queue &queue, const DTensorAttention &call);

/// What cuDNN has made of a call.
struct CudnnOutcome {
  bool hasRun = false;
  /// Null, or on the device, for each sequence whether its results are right.
  const int32_t *isDone = nullptr;
};
CudnnOutcome attendWithCudnn(Queue &queue, const DTensorAttention &call);

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_GPUATTENTION_H
