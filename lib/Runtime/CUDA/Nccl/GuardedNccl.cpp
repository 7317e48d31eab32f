//===- GuardedNccl.cpp - NCCL's calls, safe from an abort -----------------===//

#include "CUDA/Nccl/GuardedNccl.h"

#include <algorithm>
#include <cstdlib>
#include <thread>
#include <utility>
#include <vector>

using namespace dtensor::runtime;

bool NcclGate::enter() {
  std::lock_guard lock(mutex);
  isOccupied = hasNewCall = !isClosed;
  return isOccupied;
}

void NcclGate::leave() {
  std::lock_guard lock(mutex);
  isOccupied = false;
  emptied.notify_all();
}

void NcclGate::close() {
  std::lock_guard lock(mutex);
  isClosed = true;
}

bool NcclGate::awaitEmpty(std::chrono::milliseconds limit) {
  std::unique_lock lock(mutex);
  return emptied.wait_for(lock, limit, [&] { return !isOccupied; });
}

ncclResult_t NcclGate::awaitCompletion(ncclComm_t communicator) {
  for (;; std::this_thread::yield()) {
    std::lock_guard lock(mutex);
    if (isClosed)
      return ncclInvalidUsage;
    ncclResult_t status = ncclSuccess;
    if (ncclResult_t refusal =
            cuda::ncclCommGetAsyncError.unchecked(communicator, &status))
      return refusal;
    if (status != ncclInProgress)
      return status;
  }
}

void NcclGate::whenQuiet(const std::function<void()> &query) {
  std::lock_guard lock(mutex);
  if (!std::exchange(hasNewCall, false) || !isOccupied)
    query();
}

bool dtensor::runtime::mayMixWithGraphs() {
  const char *setting = std::getenv("NCCL_GRAPH_MIXING_SUPPORT");
  return !setting || !*setting || std::strtol(setting, nullptr, 0) != 0;
}

namespace {
/// A thread is inside the gate from the start of its outermost group to the
/// end, since NCCL holds on to the group's communicators for that long.
struct Caller {
  NcclGate *gate = nullptr;
  int groupDepth = 0;
  /// The communicators that the thread has used since it entered the gate.
  std::vector<ncclComm_t> communicators;
};
} // namespace

static thread_local Caller caller;

static bool enter() {
  return caller.groupDepth > 0 || (caller.gate && caller.gate->enter());
}

bool guarded::beginCall(ncclComm_t communicator) {
  if (!enter())
    return false;
  if (std::ranges::count(caller.communicators, communicator) == 0)
    caller.communicators.push_back(communicator);
  return true;
}

ncclResult_t guarded::endCall(ncclResult_t status) {
  bool isInProgress = status == ncclInProgress;
  if (isInProgress)
    status = ncclSuccess;
  if (caller.groupDepth > 0)
    return status;
  for (ncclComm_t communicator : caller.communicators)
    if (isInProgress && status == ncclSuccess)
      status = caller.gate->awaitCompletion(communicator);
  caller.communicators.clear();
  caller.gate->leave();
  return status;
}

NcclGate *guarded::exchangeGate(NcclGate *gate) {
  return std::exchange(caller.gate, gate);
}

template <>
ncclResult_t guarded::call<cuda::ncclGroupStart>() {
  if (!enter())
    return ncclInvalidUsage;
  ncclResult_t status = cuda::ncclGroupStart.unchecked();
  if (status == ncclSuccess)
    ++caller.groupDepth;
  return endCall(status);
}

template <>
ncclResult_t guarded::call<cuda::ncclGroupEnd>() {
  if (caller.groupDepth == 0)
    return ncclInvalidUsage;
  --caller.groupDepth;
  return endCall(cuda::ncclGroupEnd.unchecked());
}

void guarded::endOpenGroups() {
  while (caller.groupDepth > 0)
    guarded::ncclGroupEnd();
}
