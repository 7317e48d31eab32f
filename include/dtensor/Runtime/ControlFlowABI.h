//===- ControlFlowABI.h - Loops and branches of GPU programs ------*- C -*-===//
//
// The imports with which the host of a GPU program takes its decisions. See
// ProgramABI.h for what holds of all imports.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_RUNTIME_CONTROLFLOWABI_H
#define DTENSOR_RUNTIME_CONTROLFLOWABI_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/// Waits for the compute stream, and copies `bytes` from the device to the
/// host. A program that imports this is never replayed, and cannot be captured
/// in a CUDA graph.
int32_t dtensorRead(void *runtime, const void *device, int64_t bytes,
                    void *host);

/// Gives 1 if this run only measures the scratch memory of library calls, and
/// otherwise 0. Such a run must make each call that any run could make, and
/// dtensorRead gives it zeros.
int32_t dtensorIsMeasuring(void *runtime, int64_t *isMeasuring);

#ifdef __cplusplus
}
#endif

#endif // DTENSOR_RUNTIME_CONTROLFLOWABI_H
