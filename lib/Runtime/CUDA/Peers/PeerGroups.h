//===- PeerGroups.h - Which groups use peer memory --------------*- C++ -*-===//
//
// The first program that has a group in its "peer_groups" makes the world try
// peer memory for it: check where the ranks are, share the inboxes, and prove
// the path. If a step fails on any rank, the group's collectives go through
// NCCL.
//
// The verdict holds for all groups along the same axes, so that every rank
// makes the same calls. Replay.h needs that to record them.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_PEERS_PEERGROUPS_H
#define DTENSOR_LIB_RUNTIME_CUDA_PEERS_PEERGROUPS_H

#include "CUDA/Libraries/Libraries.h"
#include "CUDA/Nccl/NcclCommunicators.h"
#include "CUDA/Peers/PeerWaits.h"
#include "CUDA/Peers/RoundOrder.h"

namespace dtensor::runtime {

/// What one program has got.
struct PeerProgram {
  /// For each of the manifest's "groups", the entry of DTensorFrame::peers, and
  /// DTensorTransport::reason.
  std::vector<void *> table;
  std::vector<std::string> reasons;
  /// The site of each collective. Null unless some group uses peer memory.
  std::shared_ptr<const std::vector<Site>> sites;
  int64_t firstSite = 0;
};

class PeerGroups {
public:
  PeerGroups(World &world, Libraries &libraries)
      : world(world), libraries(libraries), waits(world.getPeers()) {}
  /// The device must be idle, unless `keep` was called.
  ~PeerGroups();

  /// Tries those of the manifest's "peer_groups" that are new, with work on
  /// `stream`. All ranks call this together.
  PeerProgram prepare(const Manifest &manifest, NcclCommunicators &nccl,
                      cudaStream_t stream);

  /// Calls `body`, which enqueues a run of `program` on `stream`, and orders it
  /// after the other runs that use peer memory.
  void runInTurn(const PeerProgram &program, cudaStream_t stream,
                 const std::function<void()> &body);

  PeerWaits &getWaits() { return waits; }
  /// Leaves all memory in place until the process ends.
  void keep();

private:
  struct Verdict {
    /// Null if the group uses NCCL, for `reason`.
    std::unique_ptr<Inboxes> inboxes;
    std::string reason;
  };
  Verdict tryGroup(const std::vector<int> &groupRanks, NcclCommunicators &nccl,
                   ncclComm_t communicator, cudaStream_t stream);

  World &world;
  Libraries &libraries;
  /// Keyed by the group that rank 0 is in, so all ranks have the same keys.
  std::map<std::vector<int>, Verdict> verdicts;
  PeerWaits waits;
  std::optional<RoundOrder> order;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_PEERS_PEERGROUPS_H
