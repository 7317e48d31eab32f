//===- GpuAttention.h - Attention on a GPU ----------------------*- C++ -*-===//
//
// Implements dtensorAttention for GPU programs. The runtime's own kernels do
// the decoding, and whatever else cuDNN cannot compute.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_LIBRARIES_GPUATTENTION_H
#define DTENSOR_LIB_RUNTIME_CUDA_LIBRARIES_GPUATTENTION_H

#include "CUDA/Queue.h"

namespace dtensor::runtime {

/// The runtime's decoding kernel takes up to this many queries of a sequence.
constexpr int64_t maxDecodedQueries = 16;

/// Enqueues an attention or its backward.
void attend(Queue &queue, const DTensorAttention &call);

/// How much of a call cuDNN computes. The runtime's kernels do the rest.
struct CudnnOutcome {
  bool hasRun = false;
  /// In device memory, for each sequence, whether cuDNN's results for it are
  /// right. Null if they are for all sequences.
  const int32_t *isDone = nullptr;
};
CudnnOutcome attendWithCudnn(Queue &queue, const DTensorAttention &call);

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_LIBRARIES_GPUATTENTION_H
