//===- Streams.h - Collectives on a stream of their own ---------*- C++ -*-===//
//
// Adjacent collectives variant one NCCL group and share one event. The event is
// first recorded on the compute stream, so that the collectives wait for their
// inputs and for all earlier uses of their outputs' memory. It is then recorded
// on the collective stream, for the wait. Using it twice is safe because
// cudaStreamWaitEvent waits for the latest record before the call.
//
// Collectives that the compiler has scheduled are never grouped. Small ones are
// already bucketed, chunks must finish one by one, and the ops between two
// starts may differ by rank, while NCCL needs the same groups on all ranks.
//
// Every collective has a wait, so the streams are joined at the end, as the
// capture of a CUDA graph requires.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_STREAMS_H
#define DTENSOR_LIB_CONVERSION_GPU_STREAMS_H

#include "Outline/HostBuilder.h"

namespace mlir::dtensor {

class Streams {
public:
  Streams(HostBuilder &host, Manifest &manifest)
      : host(host), manifest(manifest) {}

  LogicalResult start(collective::StartOpInterface op,
                      function_ref<LogicalResult(Value stream)> enqueue);
  void wait(collective::WaitOp op);

private:
  /// Returns an event that no collective in flight is using.
  size_t takeEvent();
  Value loadEvent(size_t event);

  HostBuilder &host;
  Manifest &manifest;
  DenseMap<Operation *, size_t> events;
  /// For each event, the number of its waits that have not been emitted yet.
  SmallVector<int64_t> pendingWaits;
  /// The event of the open NCCL group, if there is one.
  std::optional<size_t> group;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_STREAMS_H
