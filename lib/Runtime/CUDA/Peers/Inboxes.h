//===- Inboxes.h - The memory that a group shares ---------------*- C++ -*-===//
//
// One rank's inbox, its mappings of the other ranks', and the DTensorPeers that
// points to them all.
//
// Ranks end their worlds at different times, and CUDA forbids freeing memory
// that another process still maps. So each rank says in the world's shared file
// when it has unmapped the others' inboxes. An inbox whose peers do not say so
// soon stays allocated until its process ends.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_PEERS_INBOXES_H
#define DTENSOR_LIB_RUNTIME_CUDA_PEERS_INBOXES_H

#include "CUDA/Cuda.h"
#include "CUDA/Peers/Reach.h"
#include "Support/Handles.h"
#include "dtensor/Runtime/PeerABI.h"

namespace dtensor::runtime {

/// The words that DTensorPeers::waiting and DTensorPeers::stop point to.
struct PeerSignals {
  std::atomic<uint64_t> waiting;
  std::atomic<int64_t> stop;
};

class Inboxes {
public:
  /// How another rank reaches an inbox: by `handle` from another process, and
  /// by `address` from the same one.
  struct Offer {
    cudaIpcMemHandle_t handle;
    uint64_t *address;
  };

  /// All ranks of the world construct one together, each for its own group.
  Inboxes(World &world, int ordinal, std::vector<int> groupRanks);
  /// This rank's kernels must have ended, unless `keep` was called.
  ~Inboxes();

  Offer allocate();
  /// Maps the other inboxes. `offers` and `places` have every rank's in the
  /// world.
  void open(std::span<const Offer> offers, std::span<const RankPlace> places);
  /// Empties this rank's inbox, and makes `round` the next round. No kernel of
  /// any rank may use the group meanwhile. It waits for `stream`.
  void reset(uint32_t round, cudaStream_t stream);
  /// Leaves all memory allocated and mapped until the process ends.
  void keep() { isKept = true; }

  const std::vector<int> &getGroupRanks() const { return groupRanks; }
  DTensorPeers *getDeviceView() const {
    return static_cast<DTensorPeers *>(deviceView.get());
  }
  PeerSignals &getSignals() const {
    return *static_cast<PeerSignals *>(signals.get());
  }

private:
  /// What a rank has done with its mappings of the others' inboxes.
  enum class Use : uint8_t { Mapped, Unmapped, Kept };
  std::atomic<Use> &getUse(int rank) const {
    return reinterpret_cast<std::atomic<Use> *>(uses.get())[rank];
  }
  /// Returns whether all peers have unmapped our inbox, after a short wait.
  bool awaitUnmapping() const;

  World &world;
  int ordinal;
  std::vector<int> groupRanks;
  size_t usesOffset;
  Mapping uses;
  DTensorPeers view = {};
  cuda::Memory inbox, deviceView;
  cuda::HostMemory signals;
  std::vector<cuda::ImportedMemory> imported;
  bool isOffered = false, isKept = false;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_PEERS_INBOXES_H
