//===- RoundOrder.h - Rounds in turn, also in graphs ------------*- C++ -*-===//
//
// Two rounds of a group must never run at once. They are on the caller's
// stream, and NcclCommunicators orders the runs that it sees begin. But the
// caller may launch its own graphs at any time and on any stream. So, as in
// NCCL, each run that uses peer memory waits for one event and then records it,
// and a graph holds both as nodes. Runs then execute in the order in which the
// host launches them.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_PEERS_ROUNDORDER_H
#define DTENSOR_LIB_RUNTIME_CUDA_PEERS_ROUNDORDER_H

#include "CUDA/Cuda.h"

#include <optional>

namespace dtensor::runtime {

class RoundOrder {
public:
  /// These two bracket a run on `stream`, which may be capturing.
  void begin(cudaStream_t stream);
  void end(cudaStream_t stream);

  /// Whether the caller may have a graph that holds a round.
  bool hasCaptured() const { return lastCapture.has_value(); }

private:
  cuda::Event lastRun = cuda::makeEvent();
  /// Event nodes do not order the branches of one graph. So a run also records
  /// this event, for the next run of the same capture.
  cuda::Event lastCapturedRun = cuda::makeEvent();
  std::optional<unsigned long long> lastCapture;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_PEERS_ROUNDORDER_H
