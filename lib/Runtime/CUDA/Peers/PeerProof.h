//===- PeerProof.h - Comparing peer memory with NCCL ------------*- C++ -*-===//
//
// CUDA can report peer access on a machine where writes to a peer are lost or
// damaged, as with some PCIe switches and IOMMU settings. So before a program
// may use a group's inboxes, a kernel sums many rounds of words through them,
// and NCCL sums the same words.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_PEERS_PEERPROOF_H
#define DTENSOR_LIB_RUNTIME_CUDA_PEERS_PEERPROOF_H

#include "CUDA/Libraries/Libraries.h"
#include "CUDA/Nccl/NcclCommunicators.h"
#include "CUDA/Peers/Inboxes.h"

namespace dtensor::runtime {

/// Returns how many rounds this rank wants a proof to have. Fails if the
/// setting is malformed.
int64_t chooseProofRounds(bool sharesGpu);

/// All ranks of the group take each step together: construction, `sumOverNccl`
/// and `sumOverPeers`. A failure that would leave the other ranks waiting, or
/// this GPU unusable, aborts the world.
class PeerProof {
public:
  /// Loads the kernel, and resets `inboxes` for it.
  PeerProof(World &world, Libraries &libraries, NcclCommunicators &nccl,
            cudaStream_t stream, Inboxes &inboxes, int64_t numRounds);
  ~PeerProof();

  void sumOverNccl(ncclComm_t communicator);
  /// Fails, with the reason, unless it gets NCCL's sums within a few seconds.
  void sumOverPeers();

private:
  /// Calls `enqueue` under the watchdog, and then `awaitStream`.
  void run(const std::function<void()> &enqueue, Seconds limit);
  /// Stops the kernel's waits if the stream takes longer than `limit`.
  void awaitStream(Seconds limit);
  std::vector<uint64_t> download(const cuda::Memory &memory) const;

  World &world;
  NcclCommunicators &nccl;
  cudaStream_t stream;
  Inboxes &inboxes;
  void *kernel;
  std::vector<int64_t> offsets;
  cuda::Memory deviceOffsets, terms, ncclSums, peerSums;
  /// Whether the stream may still have work that uses the memory above.
  bool isBusy = false;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_PEERS_PEERPROOF_H
