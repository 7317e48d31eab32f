//===- GpuLibraries.h - Calling the GPU runtime with no program -*- C++ -*-===//

#ifndef DTENSOR_TEST_UNIT_RUNTIME_HELPERS_GPULIBRARIES_H
#define DTENSOR_TEST_UNIT_RUNTIME_HELPERS_GPULIBRARIES_H

#include "CUDA/Queue.h"
#include "Helpers/OnDouble.h"
#include "Helpers/Ranks.h"
#include "Support/Numbers.h"

#include <random>

/// Floats of a DTensorElementType in the double's memory, at first all NaN.
class Floats {
public:
  /// `shift` elements come before the first, to misalign it.
  Floats(int64_t type, int64_t count, int64_t shift = 0) : type(type) {
    int64_t bytes = dtensor::runtime::getFloatBytes(type);
    data = allocate<char>((count + shift) * bytes + 1, -1) + shift * bytes;
  }

  double get(int64_t index) const {
    return visit([&]<typename T>(T *all) -> double {
      return static_cast<dtensor::runtime::Wide<T>>(all[index]);
    });
  }
  void set(int64_t index, double value) {
    visit([&]<typename T>(T *all) {
      all[index] =
          static_cast<T>(static_cast<dtensor::runtime::Wide<T>>(value));
      return 0.0;
    });
  }

  int64_t type;
  void *data;

private:
  template <typename Body>
  double visit(Body body) const {
    if (type == DTENSOR_F16)
      return body(static_cast<dtensor::runtime::Float16 *>(data));
    if (type == DTENSOR_BF16)
      return body(static_cast<dtensor::runtime::BFloat16 *>(data));
    return type == DTENSOR_F32 ? body(static_cast<float *>(data))
                               : body(static_cast<double *>(data));
  }
};

/// Stands in for a GpuInstance, so that a test can make one library call.
class FakeRun {
public:
  using Queue = dtensor::runtime::Queue;

  /// Measures the scratch memory that `call` needs, gives it exactly that, and
  /// waits for it. Returns the device's fault, if there is one.
  std::string getFault(const std::function<void(Queue &)> &call) {
    frame.computeStream = stream;
    size_t bytes = frame.blasWorkspaceBytes = 1024;
    frame.failedCheck = failedCheck;
    {
      Queue measure(Queue::Mode::Measure, frame, 0, libraries, commands);
      call(measure);
      bytes = std::max(bytes, measure.getScratchNeed());
    }
    frame.blasWorkspace = allocate<char>(bytes + Queue::arrivalBytes, -1);
    Queue queue(Queue::Mode::Issue, frame, bytes, libraries, commands);
    isCaptured ? runAsGraph([&] { call(queue); }) : call(queue);
    if (cudaError_t status = cudaStreamSynchronize(stream))
      return cudaGetErrorString(status);
    cudaFree(frame.blasWorkspace);
    return "";
  }
  void operator()(const std::function<void(Queue &)> &call) {
    ASSERT_EQ(getFault(call), "");
  }

  /// Whether calls are captured, and then launched as a graph.
  bool isCaptured = false;
  int64_t *failedCheck = allocate<int64_t>(1, -1);

private:
  void runAsGraph(const std::function<void()> &body) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed);
    body();
    ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
    cudaGraphInstantiateWithFlags(&executable, graph, 0);
    ASSERT_EQ(cudaGraphLaunch(executable, stream), cudaSuccess);
  }

  cudaStream_t stream = makeStream();
  dtensor::runtime::Libraries libraries{0};
  dtensor::runtime::CommandList commands;
  DTensorFrame frame = {};
};

/// Runs `body` in a process of its own, on the double.
inline void onDouble(const std::function<void(FakeRun &)> &body) {
  onRanks(1, [&](const char *, int) {
    setenv("DTENSOR_CUDA_LIBRARY_PATH", CUDA_DOUBLE, /*overwrite=*/1);
    FakeRun run;
    body(run);
  });
}

#endif // DTENSOR_TEST_UNIT_RUNTIME_HELPERS_GPULIBRARIES_H
