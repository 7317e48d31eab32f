//===- Nccl.h - Running on the caller's NCCL communicators --------*- C -*-===//
//
// A world starts a communicator for each group of ranks that its GPU programs
// need. A caller that has one for such a group already can lend it instead.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_RUNTIME_NCCL_H
#define DTENSOR_RUNTIME_NCCL_H

#include "dtensor/Runtime/Runtime.h"

#include <nccl.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct DTensorLoan {
  /// A communicator on the current device. It must outlive the world, which
  /// neither destroys nor aborts it, but revokes it if one of the world's calls
  /// is stuck inside it after a failure. A run's collectives follow the
  /// earlier work on the run's stream and precede the later, so the caller's
  /// own collectives on that stream need no other ordering.
  ncclComm_t communicator;
  /// The world's rank for each of the communicator's, ascending. Null stands
  /// for all of the world.
  const int64_t *ranks;
  /// Called once, on another thread, if the world fails, as when a rank dies.
  /// A stream may be blocked until the communicator is aborted, which this may
  /// do; the world makes no more use of it. It keeps the process alive, as a
  /// DTensorFailureHandler does. Null if the caller has a watchdog.
  void (*onFailure)(void *userData, ncclComm_t communicator,
                    const char *reason);
  void *userData;
} DTensorLoan;

/// All ranks of `world` call this together, each with the communicator of its
/// own group, before they create an instance that needs that group. On a mesh
/// of several axes, they call it once for each of the manifest's "groups".
int dtensorWorldLendCommunicator(DTensorWorld *world, const DTensorLoan *loan);

#ifdef __cplusplus
}
#endif

#endif // DTENSOR_RUNTIME_NCCL_H
