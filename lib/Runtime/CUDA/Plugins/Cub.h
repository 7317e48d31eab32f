//===- Cub.h - The interface of libDTensorCub.so ----------------*- C++ -*-===//
//
// CUB's host code has to link a CUDA runtime, which CPU programs do not need.
// So it is a library of its own, loaded with a program that may call it.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_PLUGINS_CUB_H
#define DTENSOR_LIB_RUNTIME_CUDA_PLUGINS_CUB_H

#include <cuda_runtime_api.h>

#include <cstdint>

namespace dtensor::runtime::cub {

/// A stable sort of fewer than 2^32 unsigned integers of 8 or 16 bytes, by
/// their bits from `firstBit` up to `endBit`.
struct Sort {
  const void *words;
  void *sorted;
  int64_t count, wordBytes, firstBit, endBit;
  void *workspace;
  size_t workspaceBytes;
};

} // namespace dtensor::runtime::cub

/// Enqueues `sort` on `stream`. If its workspace is null, only sets its
/// `workspaceBytes`. Returns null on success, and otherwise a message.
extern "C" const char *dtensorCubSort(dtensor::runtime::cub::Sort *sort,
                                      cudaStream_t stream);

#endif // DTENSOR_LIB_RUNTIME_CUDA_PLUGINS_CUB_H
