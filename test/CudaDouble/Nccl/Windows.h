//===- Windows.h - Memory that is registered with NCCL ----------*- C++ -*-===//
//
// With symmetric windows, NCCL trusts that all ranks pass the same offsets, and
// that a window outlives the calls and graphs that use it. Breaking either rule
// hangs or corrupts data there, and is an error here.
//
// CUDA_DOUBLE_WINDOWS=0 makes registration fail, and ncclMemAlloc fails above
// CUDA_DOUBLE_NCCL_BYTES.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TEST_CUDADOUBLE_NCCL_WINDOWS_H
#define DTENSOR_TEST_CUDADOUBLE_NCCL_WINDOWS_H

#include "Memory.h"

#include <nccl.h>

namespace cuda_double {

// All of these need the lock.

void openWindows(ncclComm_t communicator, ncclUniqueId id, int size, int rank);
void closeWindows(ncclComm_t communicator);

/// Where a buffer of a collective lies. All ranks must agree on it.
struct WindowOffset {
  bool operator==(const WindowOffset &) const = default;

  /// Counts the communicator's registrations from 1. It is 0 for no window.
  int64_t window = 0;
  uint64_t offset = 0;
};

WindowOffset findWindow(ncclComm_t communicator, Range buffer);

/// Refuses if the window has been deregistered since `findWindow`.
void checkWindow(ncclComm_t communicator, WindowOffset place);

} // namespace cuda_double

#endif // DTENSOR_TEST_CUDADOUBLE_NCCL_WINDOWS_H
