//===- Replicas.h - Checking that replicas are equal --------------*- C -*-===//
//
// A program assumes that all ranks pass the same values for a replicated
// argument. If they do not, as when each loads another batch, its results are
// wrong. These functions have each run compare fingerprints of such arguments.
//
// Integers must be equal. Floats may differ by rounding, since replicas that a
// GPU computes with atomics do.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_RUNTIME_REPLICAS_H
#define DTENSOR_RUNTIME_REPLICAS_H

#include "dtensor/Runtime/Runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/// What an argument is, which decides how its replicas may differ on a GPU.
typedef enum DTensorRole {
  DTENSOR_DATA,
  /// Training may carry its replicas apart, a little in each step.
  DTENSOR_PARAMETER,
  /// It may overflow on some ranks only, under loss scaling.
  DTENSOR_GRADIENT,
} DTensorRole;

/// An argument to compare along each mesh axis that replicates it.
typedef struct DTensorReplica {
  /// Its index among the manifest's "arguments", and a DTensorRole.
  int64_t argument, role;
  /// For the message "`name` must be replicated, but ranks 0 and 1 hold
  /// different values; `advice`".
  const char *name, *advice;
} DTensorReplica;

/// Has the runs that follow compare `replicas`, which are copied. All ranks
/// must list the same ones. A difference is DTENSOR_DISAGREEMENT on all ranks.
///
/// `stamps` has a number for each replica, and each run reads it anew, so it
/// must outlive the instance. A run skips a replica if its ranks all give the
/// same nonzero stamp. So a stamp names a value that is known to be equal, and
/// 0 means that nothing is known.
///
/// A CPU program does not run if replicas differ. A GPU program does, since
/// dtensorInstanceEnqueue does not wait for the device. The difference is then
/// reported by the first enqueue that finds the fingerprints finished, by
/// dtensorInstanceSynchronize, or by dtensorWorldConfirmReplicas. A run that
/// the caller captures into a CUDA graph compares nothing.
int dtensorInstanceCompareReplicas(DTensorInstance *instance,
                                   const DTensorReplica *replicas,
                                   const uint64_t *stamps, int64_t count);

/// Finishes the comparisons of the GPU runs so far, and fails if replicas
/// differed. It waits until the last of those runs has begun on the device, not
/// until it has ended. Collective, unless no comparison is unfinished.
int dtensorWorldConfirmReplicas(DTensorWorld *world);

#ifdef __cplusplus
}
#endif

#endif // DTENSOR_RUNTIME_REPLICAS_H
