//===- Streams.h - Collectives on a stream of their own ---------*- C++ -*-===//
//
// Collectives that start with nothing between them are one NCCL group, and have
// one event. It is recorded first on the compute stream, for the inputs and for
// all earlier uses of the outputs' memory, and then on the collective stream,
// for the results. A stream waits for the record that came last before the
// call.
//
// Those that the compiler has scheduled are never grouped. Small ones are in
// buckets already, chunks must end one by one, and what lies between two starts
// may differ by rank, while NCCL needs the same groups on all.
//
// Every collective is waited for, so the streams are joined at the end, as the
// capture of a CUDA graph requires.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_STREAMS_H
#define DTENSOR_LIB_CONVERSION_GPU_STREAMS_H

#include "Program/HostBuilder.h"

namespace mlir::dtensor {

class Streams {
public:
  Streams(HostBuilder &host, Manifest &manifest)
      : host(host), manifest(manifest) {}

  LogicalResult start(collective::StartOpInterface op,
                      function_ref<LogicalResult(Value stream)> enqueue);
  void wait(collective::WaitOp op);

private:
  /// An event that no collective in flight has.
  size_t takeEvent();
  Value loadEvent(size_t event);

  HostBuilder &host;
  Manifest &manifest;
  DenseMap<Operation *, size_t> events;
  /// For each event, the waits that are still to come.
  SmallVector<int64_t> pendingWaits;
  /// The event of the NCCL group that is open.
  std::optional<size_t> group;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_STREAMS_H
