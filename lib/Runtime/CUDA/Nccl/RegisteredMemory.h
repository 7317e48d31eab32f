//===- RegisteredMemory.h - Memory for symmetric kernels --------*- C++ -*-===//
//
// A world has one block of memory that is registered with its communicators as
// an NCCL window. It holds the registered region of one run at a time, which is
// safe because a world's runs execute in order. Where the block cannot serve a
// run, the region lies in the run's workspace, and NCCL uses its other kernels.
//
// NCCL picks a kernel on each rank alone, by where the buffers are, so all
// ranks must decide alike. Each decision here follows from state that changes
// on all ranks together, and the handshake confirms it.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_NCCL_REGISTEREDMEMORY_H
#define DTENSOR_LIB_RUNTIME_CUDA_NCCL_REGISTEREDMEMORY_H

#include "CUDA/Nccl/NcclCommunicators.h"
#include "Core/Regions.h"

#include <limits>

namespace dtensor::runtime {

/// The world's block.
class RegisteredMemory {
public:
  /// `idleStream` is one of the runtime's own, on the GPU `ordinal`.
  RegisteredMemory(World &world, NcclCommunicators &nccl, int ordinal,
                   cudaStream_t idleStream)
      : world(world), nccl(nccl), ordinal(ordinal), idleStream(idleStream) {}
  /// The device must have finished all runs.
  ~RegisteredMemory();

private:
  friend class RegisteredRegion;
  using Windows = std::map<ncclComm_t, ncclWindow_t>;

  /// Makes the block hold `needed` bytes, if it can, and registers it with
  /// `communicators`. If `mayGrow`, a larger block gets room to spare.
  void prepare(size_t needed, bool mayGrow,
               std::span<const ncclComm_t> communicators, cudaStream_t stream);
  /// Returns the new windows, or nothing if any rank has failed.
  std::optional<Windows> addWindows(void *memory, size_t size,
                                    std::span<const ncclComm_t> communicators);
  bool holdsOnAllRanks(bool holds);

  World &world;
  NcclCommunicators &nccl;
  int ordinal;
  cudaStream_t idleStream;

  cuda::NcclMemory block;
  Windows windows;
  /// `refusedBytes` is the least size for which a rank has got no block, or
  /// 0 once NCCL has refused a window.
  size_t bytes = 0, refusedBytes = std::numeric_limits<size_t>::max();
  /// Counts the blocks. Their addresses will not do, since one may recur.
  int64_t version = 0;
  /// Whether a run that uses the block is being enqueued.
  bool isInUse = false;
};

/// One instance's use of the block.
class RegisteredRegion {
public:
  /// Where the region of a run will lie.
  enum class Place : uint8_t {
    Workspace,
    Block,
    /// In the block if `prepare` succeeds, and otherwise in the workspace.
    Undecided,
  };

  /// All ranks call this together. `table` has an ncclComm_t for each of the
  /// manifest's "groups".
  RegisteredRegion(RegisteredMemory &memory, const Manifest &manifest,
                   const Regions &regions, void *const *table);

  /// Decides for the next run, which is on `stream`. Stores the block's address
  /// in `addresses` if the region will lie there.
  Place choose(cudaStream_t stream, Regions::Addresses &addresses) const;

  /// Calls `body`, which enqueues the run. Call this on all ranks together,
  /// inside NcclCommunicators::beginRun. If `place` is Undecided, this waits
  /// for the earlier runs, may change `addresses`, and outdates the instance's
  /// CUDA graphs.
  void use(Place place, cudaStream_t stream, Regions::Addresses &addresses,
           const std::function<void()> &body);

private:
  RegisteredMemory &memory;
  const Regions &regions;
  /// The index of the region, or -1 if the instance never uses the block.
  int64_t index = -1;
  bool hasSymbolicSizes;
  /// Those of this rank that can have symmetric kernels.
  std::vector<ncclComm_t> communicators;
  /// The version of the block that was registered with them.
  int64_t version = -1;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_NCCL_REGISTEREDMEMORY_H
