//===- GuardedNccl.h - NCCL's calls, safe from an abort ---------*- C++ -*-===//
//
// A GPU program's calls of NCCL go through these wrappers. ncclCommAbort frees
// a communicator, so it must not run while another thread is inside NCCL. Each
// wrapper therefore passes through a gate, which the aborting thread closes
// first.
//
// The wrappers also wait until a non-blocking communicator has put its work on
// the stream, so they never return ncclInProgress.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_NCCL_GUARDEDNCCL_H
#define DTENSOR_LIB_RUNTIME_CUDA_NCCL_GUARDEDNCCL_H

#include "CUDA/Cuda.h"

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <tuple>

namespace dtensor::runtime {

/// Knows whether a thread is inside NCCL with one of a world's communicators.
class NcclGate {
public:
  /// Marks this thread as inside NCCL. Returns false if the gate is closed.
  bool enter();
  void leave();

  /// No thread enters from now on.
  void close();
  /// Waits up to `limit` for the thread inside to leave. Returns whether the
  /// gate is empty.
  bool awaitEmpty(std::chrono::milliseconds limit);

  /// Polls until `communicator` no longer reports ncclInProgress, or until the
  /// gate closes, and returns its status. The thread inside calls this.
  ncclResult_t awaitCompletion(ncclComm_t communicator);

  /// Calls `query`, the watchdog's poll for errors, if that is safe now. On a
  /// non-blocking communicator, ncclCommGetAsyncError frees the state of the
  /// last call, so it must not overlap a call that is making progress. So
  /// `query` runs only if the gate is empty, or if the same call has been
  /// blocked inside since the last poll.
  void whenQuiet(const std::function<void()> &query);

private:
  std::mutex mutex;
  std::condition_variable emptied;
  bool isClosed = false, isOccupied = false, hasNewCall = false;
};

/// Whether a communicator may serve direct calls while a CUDA graph uses it
/// too. NCCL_GRAPH_MIXING_SUPPORT=0 forbids that.
bool mayMixWithGraphs();

namespace guarded {

/// Sets the gate that this thread's calls below go through, and returns the
/// previous one. NcclCommunicators::beginRun does this. With no gate, the calls
/// fail.
NcclGate *exchangeGate(NcclGate *gate);

/// Enters this thread's gate to make a call on `communicator`. Returns false if
/// the gate is closed.
bool beginCall(ncclComm_t communicator);
/// Ends a call for which NCCL returned `status`, and returns its final status.
/// Outside a group, this leaves the gate.
ncclResult_t endCall(ncclResult_t status);

/// Calls NCCL's `function` from inside the gate.
template <const auto &function, typename... Parameters>
ncclResult_t call(Parameters... arguments) {
  if (!beginCall(std::get<ncclComm_t>(std::tuple(arguments...))))
    return ncclInvalidUsage;
  return endCall(function.unchecked(arguments...));
}
template <>
ncclResult_t call<cuda::ncclGroupStart>();
template <>
ncclResult_t call<cuda::ncclGroupEnd>();

// NOLINTBEGIN(bugprone-macro-parentheses): `name` is being declared.
#define NCCL_FUNCTION(name, kind)                                              \
  inline constexpr decltype(&::name) name = call<cuda::name>;
// NOLINTEND(bugprone-macro-parentheses)
#include "Support/NcclFunctions.def"

/// Ends the NCCL groups that a failed program left open on this thread.
/// Otherwise NCCL would add the thread's later calls to them, PyTorch's
/// included, and never start those.
void endOpenGroups();

} // namespace guarded
} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_NCCL_GUARDEDNCCL_H
