//===- Streams.h - Streams, events and captured graphs ----------*- C++ -*-===//
//
// Streams.cpp has CUDA's functions for them, and the rules of capture.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TEST_CUDADOUBLE_STREAMS_H
#define DTENSOR_TEST_CUDADOUBLE_STREAMS_H

#include "Scheduler.h"

#include <memory>

namespace cuda_double {

/// Owns the objects behind one type of handle, so that a stale one is refused.
template <typename T>
class Handles {
public:
  template <typename... Arguments>
  T *create(Arguments &&...arguments) {
    auto object = std::make_shared<T>(std::forward<Arguments>(arguments)...);
    return (objects[object.get()] = object).get();
  }
  const std::shared_ptr<T> &
  get(const void *handle, int status = cudaErrorInvalidResourceHandle) const {
    auto found = objects.find(handle);
    require(found != objects.end(), status, "the handle ", handle,
            " is not valid");
    return found->second;
  }
  void destroy(const void *handle,
               int status = cudaErrorInvalidResourceHandle) {
    get(handle, status);
    objects.erase(handle);
  }

private:
  std::map<const void *, std::shared_ptr<T>> objects;
};

template <typename T>
Handles<T> &getHandles() {
  return getGlobal<Handles<T>>();
}

/// Defers `work`, or captures it. Gives up the lock while the stream is full.
void submit(cudaStream_t stream, const Work &work);
bool isCapturing(cudaStream_t stream);

/// Returns what later launches of `executable` run for the kernel node `node`.
Work &getKernelWork(cudaGraphExec_t executable, cudaGraphNode_t node);

/// For the calls that a capture's mode may forbid, such as cudaMalloc.
void checkSafeDuringCapture();

} // namespace cuda_double

#endif // DTENSOR_TEST_CUDADOUBLE_STREAMS_H
