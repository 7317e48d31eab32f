//===- GpuInstance.h - A GPU program on one rank ----------------*- C++ -*-===//
//
// The meeting before each run is between the ranks' hosts, and involves no
// stream. They use it to tell each other of failed checks too, and to decide
// whether to replay.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_GPUINSTANCE_H
#define DTENSOR_LIB_RUNTIME_GPUINSTANCE_H

#include "Instance.h"
#include "Replay.h"

namespace dtensor::runtime {

class GpuInstance final : public Instance {
public:
  GpuInstance(const Program &program, World *world);
  ~GpuInstance() override;

  size_t getLaunchWorkspaceBytes() const;
  int64_t getNumReplays() const { return cache.getNumReplays(); }

  /// `publishes` is whether the caller may use the results before it has heard
  /// from `synchronize`.
  void enqueue(std::span<void *const> buffers, const DTensorLaunch &launch,
               bool publishes = true);
  void synchronize(cudaStream_t stream);

  void run(std::span<void *const> buffers) override;
  void runFallback(int64_t id, std::span<const DTensorBuffer> buffers) override;

  void setAttentionHandler(DTensorAttentionHandler handler, void *data) {
    attentionHandler = handler;
    attentionData = data;
  }
  void runAttention(const DTensorAttention &call);

private:
  DTensorFrame makeFrame(std::span<void *const> buffers,
                         const DTensorLaunch &launch);
  /// Gives the matches that all ranks have.
  ReplayCache::Matches confer(bool isCapturing, ReplayCache::Matches ours);
  /// Calls `body`, which enqueues or records the run, under the watchdog.
  void watch(cudaStream_t stream, bool publishes,
             const std::function<void()> &body);
  void launch(DTensorFrame &frame);
  std::unique_ptr<Recording> record(DTensorFrame frame);
  void replay(const Recording &recording, cudaStream_t stream);
  /// Says why the program ended early, and closes what it left open.
  std::string cleanUpAfter(const DTensorFrame &frame) const;
  [[noreturn]] void reportFailure(const std::string &message, bool inHandler,
                                  size_t place);

  Device *device = nullptr;
  DeviceProgram *loaded = nullptr;
  void *const *communicators = nullptr;
  DTensorAttentionHandler attentionHandler = nullptr;
  void *attentionData = nullptr;
  ReplayCache cache;
  /// Not null while the program is being recorded.
  Recording *recording = nullptr;
  /// For `run`.
  cuda::Memory ownWorkspace;
  size_t ownWorkspaceBytes = 0;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_GPUINSTANCE_H
