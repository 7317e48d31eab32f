//===- Observer.h - Timing a program's collectives ----------------*- C -*-===//

#ifndef DTENSOR_RUNTIME_OBSERVER_H
#define DTENSOR_RUNTIME_OBSERVER_H

#include "dtensor/Runtime/Runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/// Gets 1 before the call that starts each of the manifest's "collectives", in
/// their order, and 0 when that call or its NCCL group has returned. On a GPU
/// the collective is then only enqueued, and a replayed run makes no such call.
typedef void (*DTensorObserver)(void *userData, int32_t begins);

/// Has `observer` watch this thread's runs of `program`, until it is set to
/// null. No other thread may be running the program during this call. A program
/// that is not observed calls the transport directly.
int dtensorProgramSetObserver(DTensorProgram *program, DTensorObserver observer,
                              void *userData);

#ifdef __cplusplus
}
#endif

#endif // DTENSOR_RUNTIME_OBSERVER_H
