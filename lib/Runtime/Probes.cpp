//===- Probes.cpp - Many small checks in one call -------------------------===//

#include "dtensor/Runtime/Probes.h"

#include <exception>

int32_t dtensorProbesMatch(const DTensorProbe *probes) {
  try {
    for (const DTensorProbe *probe = probes; probe->read; ++probe)
      if (probe->read(probe->object) != probe->expected)
        return 0;
  } catch (const std::exception &) {
    return 0;
  }
  return 1;
}
