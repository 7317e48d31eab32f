//===- Observer.h - Collectives that tell an observer -----------*- C++ -*-===//
//
// Implements dtensorProgramSetObserver. An observed program's imports of NCCL
// are replaced by wrappers, so a program that is not observed pays nothing.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_OBSERVER_H
#define DTENSOR_LIB_RUNTIME_OBSERVER_H

#include "Core/Manifest.h"
#include "dtensor/Runtime/Observer.h"

#include <functional>
#include <string_view>

namespace dtensor::runtime {

/// Sets the observer of the calls that this thread makes. It may be null.
void setObserver(DTensorObserver observer, void *data,
                 const Manifest &manifest);

/// Calls `run`, which runs the program that has `manifest`. A collective that
/// goes over peer memory makes no call, so the observer hears of it at the next
/// one that does, or here.
void observeRun(const Manifest &manifest, const std::function<void()> &run);

/// Returns a wrapper that tells the observer and calls `function`, which is the
/// import `name` of a CPU or a GPU program. Returns `function` itself if it
/// neither starts nor ends a collective.
void *wrapForObserver(std::string_view name, void *function, bool isForGpu);

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_OBSERVER_H
