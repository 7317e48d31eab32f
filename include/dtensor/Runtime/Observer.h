//===- Observer.h - Timing a program's collectives ----------------*- C -*-===//
//
// Lets a profiler see when each collective of a run begins and ends.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_RUNTIME_OBSERVER_H
#define DTENSOR_RUNTIME_OBSERVER_H

#include "dtensor/Runtime/Runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/// Called twice for each of the manifest's "collectives", in their order: with
/// `begins` = 1 just before the NCCL call, and with 0 once that call, or the
/// NCCL group around it, has returned. On the CPU the collective has then
/// finished. On a GPU it has only been enqueued. One that went over peer memory
/// has no NCCL call, so its two calls come later, with nothing between them.
typedef void (*DTensorObserver)(void *userData, int32_t begins);

/// Has `observer` watch the runs of `program` that this thread makes, or stops
/// that if `observer` is null. No other thread may be running the program
/// during this call. An observed program is never replayed as a CUDA graph, and
/// one that is not observed pays nothing. Fails if `program` is null.
int dtensorProgramSetObserver(DTensorProgram *program, DTensorObserver observer,
                              void *userData);

#ifdef __cplusplus
}
#endif

#endif // DTENSOR_RUNTIME_OBSERVER_H
