//===- Observer.cpp - Collectives that tell an observer -------------------===//

#include "Observer.h"

#include "CUDA/Queue.h"

#include <nccl.h>

#include <atomic>
#include <vector>

using dtensor::runtime::Manifest;
using dtensor::runtime::Queue;
using Kind = dtensor::runtime::Command::Kind;

namespace {
struct Observation {
  void tell(int32_t begins) const {
    if (observer)
      observer(data, begins);
  }

  /// Tells of the collectives before the site `end` that the run has left out.
  void catchUp(int64_t end) {
    for (; next < sites.size() && sites[next] <= end; ++next)
      if (sites[next] < end) {
        tell(1);
        tell(0);
      }
  }

  DTensorObserver observer = nullptr;
  void *data = nullptr;
  const Manifest *manifest = nullptr;
  /// If the program may use peer memory, the site of each collective's NCCL
  /// call, and how many of those the run has passed.
  std::vector<int64_t> sites = {};
  size_t next = 0;
  /// How deep this thread is in NCCL groups, and how many collectives the
  /// observer has seen begin but not end.
  int groupDepth = 0, unfinished = 0;
};

thread_local Observation observation;

/// Wraps one function of NCCL. Several have the same type, so `Number` gives
/// each its own instantiation, and thereby its own `original`.
template <bool isForGpu, Kind kind, typename Function, int Number>
struct Wrapper;

template <bool isForGpu, Kind kind, int Number, typename... Arguments>
struct Wrapper<isForGpu, kind, ncclResult_t(Arguments...), Number> {
  static ncclResult_t call(Arguments... arguments) {
    auto function = reinterpret_cast<decltype(&call)>(original.load());
    // A pass that only measures scratch memory starts nothing.
    if (isForGpu && Queue::getCurrent().getMode() == Queue::Mode::Measure)
      return function(arguments...);
    if (kind == Kind::Collective) {
      if (isForGpu)
        observation.catchUp(Queue::getCurrent().getFrame().currentSite);
      ++observation.unfinished;
      observation.tell(1);
    } else {
      observation.groupDepth += kind == Kind::GroupStart ? 1 : -1;
    }
    ncclResult_t result = function(arguments...);
    for (; observation.groupDepth == 0 && observation.unfinished > 0;
         --observation.unfinished)
      observation.tell(0);
    return result;
  }

  static void *wrap(void *function) {
    original = function;
    return reinterpret_cast<void *>(&call);
  }

  static inline std::atomic<void *> original;
};
} // namespace

/// A permute is a group of one send and one receive, and counts only once.
static bool isIgnored(std::string_view name) { return name == "ncclRecv"; }

static bool beginsCollective(std::string_view name) {
#define NCCL_FUNCTION(import, kind)                                            \
  if (name == #import)                                                         \
    return Kind::kind == Kind::Collective && !isIgnored(name);
#include "Support/NcclFunctions.def"
  return false;
}

void dtensor::runtime::setObserver(DTensorObserver observer, void *data,
                                   const Manifest &manifest) {
  observation = {observer, data, &manifest};
  if (!observer || manifest.peerGroups.empty())
    return;
  for (int64_t site = 0; site < std::ssize(manifest.sites); ++site)
    if (beginsCollective(manifest.sites[site].what))
      observation.sites.push_back(site);
}

void dtensor::runtime::observeRun(const Manifest &manifest,
                                  const std::function<void()> &run) {
  if (observation.manifest != &manifest)
    return run();
  observation.next = 0;
  run();
  observation.catchUp(INT64_MAX);
}

template <bool isForGpu>
static void *findWrapper(std::string_view name, void *function) {
  if (isIgnored(name))
    return function;
#define NCCL_FUNCTION(import, kind)                                            \
  if (name == #import)                                                         \
    return Wrapper<isForGpu, Kind::kind, decltype(import), __LINE__>::wrap(    \
        function);
#include "Support/NcclFunctions.def"
  return function;
}

void *dtensor::runtime::wrapForObserver(std::string_view name, void *function,
                                        bool isForGpu) {
  return isForGpu ? findWrapper<true>(name, function)
                  : findWrapper<false>(name, function);
}
