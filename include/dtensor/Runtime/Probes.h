//===- Probes.h - Many small checks in one call -------------------*- C -*-===//
//
// For bindings to interpreted languages. Before each run they must know that
// no parameter has moved, and asking one by one costs more than a small run.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_RUNTIME_PROBES_H
#define DTENSOR_RUNTIME_PROBES_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct DTensorProbe {
  intptr_t (*read)(void *object);
  void *object;
  intptr_t expected;
} DTensorProbe;

/// Whether each `read` gives what is expected of it, and none throws. A probe
/// whose `read` is null ends the list.
int32_t dtensorProbesMatch(const DTensorProbe *probes);

#ifdef __cplusplus
}
#endif

#endif // DTENSOR_RUNTIME_PROBES_H
