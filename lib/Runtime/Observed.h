//===- Observed.h - Collectives that tell an observer -----------*- C++ -*-===//

#ifndef DTENSOR_LIB_RUNTIME_OBSERVED_H
#define DTENSOR_LIB_RUNTIME_OBSERVED_H

#include "dtensor/Runtime/Observer.h"

#include <string_view>

namespace dtensor::runtime {

/// For the calls that this thread makes. `observer` may be null.
void setObserver(DTensorObserver observer, void *data);

/// Stands in for `function`, the import `name` of that target, and tells the
/// observer. It is `function` itself if that starts or ends no collective.
void *getObserved(std::string_view name, void *function, bool isForGpu);

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_OBSERVED_H
