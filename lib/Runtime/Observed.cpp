//===- Observed.cpp - Collectives that tell an observer -------------------===//

#include "Observed.h"

#include "CUDA/Queue.h"

#include <nccl.h>

#include <atomic>

using dtensor::runtime::Queue;

namespace {
struct Observation {
  void tell(int32_t begins) const {
    if (observer)
      observer(data, begins);
  }

  DTensorObserver observer = nullptr;
  void *data = nullptr;
  int groupDepth = 0, unfinished = 0;
};

thread_local Observation observation;

enum class Effect : uint8_t { Starts, OpensGroup, ClosesGroup };

/// `Number` tells apart the imports that have one type.
template <bool isForGpu, Effect effect, typename Function, int Number>
struct StandIn;

template <bool isForGpu, Effect effect, int Number, typename... Arguments>
struct StandIn<isForGpu, effect, ncclResult_t(Arguments...), Number> {
  static ncclResult_t call(Arguments... arguments) {
    auto function = reinterpret_cast<decltype(&call)>(original.load());
    // A pass that only measures scratch memory starts nothing.
    if (isForGpu && Queue::getCurrent().getMode() == Queue::Mode::Measure)
      return function(arguments...);
    if (effect == Effect::Starts) {
      ++observation.unfinished;
      observation.tell(1);
    } else {
      observation.groupDepth += effect == Effect::OpensGroup ? 1 : -1;
    }
    ncclResult_t result = function(arguments...);
    for (; observation.groupDepth == 0 && observation.unfinished > 0;
         --observation.unfinished)
      observation.tell(0);
    return result;
  }

  static void *standInFor(void *function) {
    original = function;
    return reinterpret_cast<void *>(&call);
  }

  static inline std::atomic<void *> original;
};
} // namespace

void dtensor::runtime::setObserver(DTensorObserver observer, void *data) {
  observation = {observer, data};
}

template <bool isForGpu>
static void *findStandIn(std::string_view name, void *function) {
#define DTENSOR_OBSERVE(import, effect)                                        \
  if (name == #import)                                                         \
  return StandIn<isForGpu, Effect::effect, decltype(import),                   \
                 __LINE__>::standInFor(function)
  DTENSOR_OBSERVE(ncclAllReduce, Starts);
  DTENSOR_OBSERVE(ncclReduceScatter, Starts);
  DTENSOR_OBSERVE(ncclAllGather, Starts);
  DTENSOR_OBSERVE(ncclAlltoAll, Starts);
  // A permute is a group of one send and one receive.
  DTENSOR_OBSERVE(ncclSend, Starts);
  DTENSOR_OBSERVE(ncclGroupStart, OpensGroup);
  DTENSOR_OBSERVE(ncclGroupEnd, ClosesGroup);
#undef DTENSOR_OBSERVE
  return function;
}

void *dtensor::runtime::getObserved(std::string_view name, void *function,
                                    bool isForGpu) {
  return isForGpu ? findStandIn<true>(name, function)
                  : findStandIn<false>(name, function);
}
