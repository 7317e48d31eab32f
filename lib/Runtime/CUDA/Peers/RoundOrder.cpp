//===- RoundOrder.cpp - Rounds in turn, also in graphs --------------------===//

#include "CUDA/Peers/RoundOrder.h"

using namespace dtensor::runtime;

/// Returns the id of the capture that `stream` is in, if any.
static std::optional<unsigned long long> findCapture(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  cuda::cudaStreamGetCaptureInfo(stream, &status, &id, /*graph=*/nullptr,
                                 /*dependencies=*/nullptr,
                                 /*edgeData=*/nullptr, /*count=*/nullptr);
  if (status == cudaStreamCaptureStatusNone)
    return std::nullopt;
  return id;
}

void RoundOrder::begin(cudaStream_t stream) {
  std::optional<unsigned long long> capture = findCapture(stream);
  if (capture && capture == lastCapture)
    cuda::cudaStreamWaitEvent(stream, lastCapturedRun.get(),
                              cudaEventWaitDefault);
  else if (capture || hasCaptured())
    cuda::cudaStreamWaitEvent(stream, lastRun.get(),
                              capture ? cudaEventWaitExternal
                                      : cudaEventWaitDefault);
}

void RoundOrder::end(cudaStream_t stream) {
  std::optional<unsigned long long> capture = findCapture(stream);
  if (!capture)
    return cuda::cudaEventRecord(lastRun.get(), stream);
  lastCapture = capture;
  cuda::cudaEventRecordWithFlags(lastRun.get(), stream,
                                 cudaEventRecordExternal);
  cuda::cudaEventRecord(lastCapturedRun.get(), stream);
}
