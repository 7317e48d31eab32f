//===- GpuInstance.h - A GPU program on one rank ----------------*- C++ -*-===//
//
// Enqueues a GPU program's runs, either call by call or from CUDA graphs.
//
// The handshake before each run is between the ranks' hosts, and involves no
// stream. The ranks also use it to tell each other about failed checks, and to
// decide together whether to replay.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_GPUINSTANCE_H
#define DTENSOR_LIB_RUNTIME_CUDA_GPUINSTANCE_H

#include "CUDA/Device.h"
#include "CUDA/Queue.h"
#include "CUDA/Replay.h"
#include "Core/Instance.h"

namespace dtensor::runtime {

class GpuInstance final : public Instance {
public:
  GpuInstance(const Program &program, World *world);
  ~GpuInstance() override;

  /// With a `stream`, the answer holds only for the next launch, on that
  /// stream.
  size_t getLaunchWorkspaceBytes(std::optional<cudaStream_t> stream = {});
  int64_t getNumReplays() const { return cache.getNumReplays(); }
  const PeerProgram &getPeers() const { return loaded->peers; }

  /// `publishes` says that the caller may use the results before `synchronize`
  /// has confirmed them; see NcclCommunicators::publishResults.
  void enqueue(std::span<void *const> buffers, const DTensorLaunch &launch,
               bool publishes = true);
  void synchronize(cudaStream_t stream);

  void run(std::span<void *const> buffers) override;
  void setSizes(std::span<const int64_t> newSizes) override;

private:
  /// Returns the scratch memory that library calls need for the current sizes.
  /// It is the first part of a launch's workspace, and the program has the
  /// rest.
  size_t getScratchBytes();
  /// Runs the program's host code, whose calls go to a Queue in `mode`. Returns
  /// whether all of them succeeded.
  bool call(DTensorFrame &frame, Queue::Mode mode);
  DTensorFrame makeFrame(std::span<void *const> buffers,
                         const DTensorLaunch &launch,
                         Regions::Addresses &addresses);
  size_t getBytesWith(const Regions::Addresses &addresses);
  struct Agreed {
    /// All ranks' proposals for replay, combined.
    ReplayCache::Proposal proposal;
    std::vector<Suspect> suspects;
  };
  /// Does the handshake. Fails on all ranks if an earlier run has failed a
  /// check on any, or if only some are capturing.
  Agreed agreeOnRun(std::span<void *const> buffers, bool isCapturing,
                    ReplayCache::Proposal ours, RegisteredRegion::Place place);
  /// Calls `body`, which enqueues or records the run, under the watchdog.
  void watch(cudaStream_t stream, bool publishes,
             const std::function<void()> &body);
  /// Makes each of the program's calls as it comes.
  void launch(DTensorFrame &frame);
  /// Makes the calls of the deferred run that `cache` holds: by `segments`, or
  /// one by one if there are none.
  void replay(std::span<const Segment> segments, const DTensorFrame &frame);
  /// Ends a run whose call at the site `index` has failed for `reason`.
  [[noreturn]] void abandon(const DTensorFrame &frame, int64_t index,
                            const std::string &reason);

  Device *device = nullptr;
  DeviceProgram *loaded = nullptr;
  void *const *communicators = nullptr;
  /// Present if the program has collectives and several ranks.
  std::optional<RegisteredRegion> registered;
  /// 0 until it has been measured for the current sizes.
  size_t scratchBytes = 0;
  CommandList commands;
  ReplayCache cache;
  /// The workspace of `run`, whose caller provides none.
  cuda::Memory ownWorkspace;
  size_t ownWorkspaceBytes = 0;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_GPUINSTANCE_H
