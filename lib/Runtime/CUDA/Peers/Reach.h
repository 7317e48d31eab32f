//===- Reach.h - Whether a group may try peer memory ------------*- C++ -*-===//
//
// The settings, and the checks of where a group's ranks are, that come before
// any memory is shared. A GPU is known by its PCI address, since each process
// may number the GPUs differently.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_PEERS_REACH_H
#define DTENSOR_LIB_RUNTIME_CUDA_PEERS_REACH_H

#include "Core/World.h"

#include <array>

namespace dtensor::runtime {

/// What each rank tells the others before they share memory.
struct RankPlace {
  /// The instances of a GPU that MIG has divided all have its address.
  std::array<char, 32> busId;
  /// See getProcessToken.
  uint64_t process;
  /// The GPU's number in that process.
  int64_t ordinal;
};

RankPlace findOwnPlace(int ordinal);

/// Whether another rank of the world is on this rank's GPU. `places` has every
/// rank's.
bool sharesGpu(World &world, std::span<const RankPlace> places);

/// Fails, with the reason, if a setting forbids peer memory, or if the group
/// cannot have it wherever its ranks' GPUs are.
void checkPeersAllowed(World &world, std::span<const int> groupRanks);

/// Fails, with the reason, if this rank's GPU should not write to the others of
/// the group.
void checkPeersReachable(World &world, std::span<const int> groupRanks,
                         std::span<const RankPlace> places);

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_PEERS_REACH_H
