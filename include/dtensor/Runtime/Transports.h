//===- Transports.h - How a group's collectives travel ------------*- C -*-===//
//
// A GPU program may exchange small tensors over peer memory, and holds NCCL's
// calls as well. Which of them runs is known only once a world has tried the
// machine, which it does when it creates the first instance that needs to know.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_RUNTIME_TRANSPORTS_H
#define DTENSOR_RUNTIME_TRANSPORTS_H

#include "dtensor/Runtime/Runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/// The strings live as long as the instance.
typedef struct DTensorTransport {
  /// "host" for a CPU program. For a GPU program, "peer" if the group's small
  /// collectives go over peer memory, and "nccl" if NCCL makes them all.
  const char *name;
  /// For one of the manifest's "peer_groups" that got "nccl", why it did.
  /// Otherwise it is empty.
  const char *reason;
} DTensorTransport;

/// Stores in `*transport` how entry `group` of the manifest's "groups"
/// communicates. All ranks get the same answer. Fails if there is no such
/// entry.
int dtensorInstanceGetTransport(const DTensorInstance *instance, int64_t group,
                                DTensorTransport *transport);

#ifdef __cplusplus
}
#endif

#endif // DTENSOR_RUNTIME_TRANSPORTS_H
