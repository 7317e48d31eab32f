//===- Reach.cpp - Whether a group may try peer memory --------------------===//

#include "CUDA/Peers/Reach.h"

#include "CUDA/Cuda.h"
#include "Support/Process.h"
#include "dtensor/Runtime/PeerABI.h"

#include <cstdlib>

using namespace dtensor::runtime;

static bool isSetTo(const char *name, std::string_view value) {
  const char *setting = std::getenv(name);
  return setting && setting == value;
}

RankPlace dtensor::runtime::findOwnPlace(int ordinal) {
  RankPlace place{{}, getProcessToken(), ordinal};
  cuda::cudaDeviceGetPCIBusId(place.busId.data(), place.busId.size(), ordinal);
  return place;
}

bool dtensor::runtime::sharesGpu(World &world,
                                 std::span<const RankPlace> places) {
  for (int rank = 0; rank < world.getSize(); ++rank)
    if (rank != world.getRank() && !world.getPeers().getNetworkTo(rank) &&
        places[rank].busId == places[world.getRank()].busId)
      return true;
  return false;
}

void dtensor::runtime::checkPeersAllowed(World &world,
                                         std::span<const int> groupRanks) {
  if (isSetTo("DTENSOR_CUDA_PEERS", "0"))
    fail("DTENSOR_CUDA_PEERS is 0");
  // Users set these on machines where a write to a peer can hang the GPU.
  if (isSetTo("NCCL_P2P_DISABLE", "1"))
    fail("NCCL_P2P_DISABLE is 1");
  if (isSetTo("NCCL_P2P_LEVEL", "LOC") || isSetTo("NCCL_P2P_LEVEL", "0"))
    fail("NCCL_P2P_LEVEL is LOC");
  if (groupRanks.size() > DTENSOR_MAX_PEERS)
    fail("its group has more than ", DTENSOR_MAX_PEERS, " ranks");
  for (int rank : groupRanks)
    if (world.getPeers().getNetworkTo(rank))
      fail(world.getPeers().nameOf(rank), " is on another host");
}

void dtensor::runtime::checkPeersReachable(World &world,
                                           std::span<const int> groupRanks,
                                           std::span<const RankPlace> places) {
  // Processes take turns on a GPU, so each round would last milliseconds.
  if (sharesGpu(world, places) && !isSetTo("DTENSOR_CUDA_PEERS", "shared"))
    fail("it shares its GPU with another rank");
  const RankPlace &ours = places[world.getRank()];
  for (int rank : groupRanks) {
    if (places[rank].busId == ours.busId)
      continue;
    // CUDA_VISIBLE_DEVICES may hide a GPU that is within reach all the same.
    // Opening its memory then decides.
    int theirs = 0, canAccess = 0;
    if (statusOf([&] {
          cuda::cudaDeviceGetByPCIBusId(&theirs, places[rank].busId.data());
        }))
      continue;
    cuda::cudaDeviceCanAccessPeer(&canAccess, static_cast<int>(ours.ordinal),
                                  theirs);
    // Native atomics tell NVLink from PCIe.
    if (canAccess && isSetTo("NCCL_P2P_LEVEL", "NVL"))
      cuda::cudaDeviceGetP2PAttribute(&canAccess,
                                      cudaDevP2PAttrNativeAtomicSupported,
                                      static_cast<int>(ours.ordinal), theirs);
    if (!canAccess)
      fail("its GPU has no peer access to that of ",
           world.getPeers().nameOf(rank));
  }
}
