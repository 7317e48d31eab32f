//===- GpuReplicas.h - Comparing replicas on a GPU --------------*- C++ -*-===//
//
// Before a run, a kernel writes the fingerprints of the suspects to host
// memory. It is launched outside the run's CUDA graphs, and nobody waits for
// it. After each enqueue, the hosts exchange the fingerprints that they find
// finished. If the device was idle, those include the run's own.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_GPUREPLICAS_H
#define DTENSOR_LIB_RUNTIME_CUDA_GPUREPLICAS_H

#include "CUDA/Libraries/Libraries.h"
#include "Core/Replicas.h"

#include <deque>

namespace dtensor::runtime {

/// The comparisons of one world that have begun and have no verdict yet. They
/// are the same on all ranks.
class GpuReplicas {
public:
  GpuReplicas(World &world, Libraries &libraries)
      : world(world), libraries(libraries) {}

  /// Enqueues the kernel for `suspects`, of which there is at least one.
  void begin(std::shared_ptr<const std::vector<Replica>> replicas,
             std::vector<Suspect> suspects, cudaStream_t stream);

  /// Judges the comparisons whose kernels have finished on all ranks, and
  /// throws `Disagreement` if replicas differ. With `waits`, that is all of
  /// them. `isOwn` says that the current call began the last one. Collective,
  /// unless there are none.
  void finish(bool waits, bool isOwn = false);

private:
  /// Where the kernel writes, and the event that follows it.
  struct Mailbox {
    cuda::HostMemory parts;
    int64_t capacity;
    cuda::Event written;
  };
  struct Comparison {
    std::shared_ptr<const std::vector<Replica>> replicas;
    std::vector<Suspect> suspects;
    Mailbox mailbox;
  };

  Mailbox takeMailbox(int64_t parts);
  /// Adds the fingerprints of a comparison that has finished to `note`.
  void stateFingerprints(const Comparison &comparison);

  World &world;
  Libraries &libraries;
  Tolerance tolerance{/*isGpu=*/true};
  std::deque<Comparison> pending;
  /// Mailboxes are reused, since freeing host memory waits for the device.
  std::vector<Mailbox> spare;
  std::string note;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_GPUREPLICAS_H
