//===- Inboxes.cpp - The memory that a group shares -----------------------===//

#include "CUDA/Peers/Inboxes.h"

#include <algorithm>
#include <thread>
#include <tuple>

using namespace dtensor::runtime;
using namespace std::chrono_literals;

static constexpr size_t slotBytes = DTENSOR_SLOT_WORDS * sizeof(uint64_t);
/// How long a rank that ends its world waits for the others to do so.
static constexpr auto unmappingPeriod = 500ms;

Inboxes::Inboxes(World &world, int ordinal, std::vector<int> groupRanks)
    : world(world), ordinal(ordinal), groupRanks(std::move(groupRanks)),
      usesOffset(world.getPeers().reserve(world.getSize() * sizeof(Use))) {}

Inboxes::~Inboxes() {
  bool hasFreed = false;
  if (!isKept)
    statusOf([&] {
      cuda::DeviceScope scope(ordinal);
      imported.clear();
      if (uses)
        getUse(world.getRank()) = Use::Unmapped;
      if (!isOffered || awaitUnmapping())
        inbox.reset();
      hasFreed = true;
    });
  std::ignore = inbox.release();
  if (hasFreed)
    return;
  if (uses)
    getUse(world.getRank()) = Use::Kept;
  for (cuda::ImportedMemory &each : imported)
    std::ignore = each.release();
  std::ignore = deviceView.release();
  std::ignore = signals.release();
}

bool Inboxes::awaitUnmapping() const {
  auto deadline = std::chrono::steady_clock::now() + unmappingPeriod;
  return std::ranges::all_of(groupRanks, [&](int rank) {
    while (getUse(rank) == Use::Mapped &&
           std::chrono::steady_clock::now() < deadline)
      std::this_thread::sleep_for(1ms);
    return getUse(rank) == Use::Unmapped;
  });
}

Inboxes::Offer Inboxes::allocate() {
  const SharedFile &file = world.getPeers().getFile();
  file.commit(usesOffset, world.getSize() * sizeof(Use));
  uses = file.map(usesOffset, world.getSize() * sizeof(Use));
  inbox = cuda::make<cuda::Memory>(cuda::cudaMalloc,
                                   2 * groupRanks.size() * slotBytes);
  deviceView = cuda::make<cuda::Memory>(cuda::cudaMalloc, sizeof(DTensorPeers));
  signals = cuda::make<cuda::HostMemory>(
      cuda::cudaHostAlloc, sizeof(PeerSignals), cudaHostAllocMapped);
  Offer offer{{}, static_cast<uint64_t *>(inbox.get())};
  cuda::cudaIpcGetMemHandle(&offer.handle, inbox.get());
  return offer;
}

void Inboxes::open(std::span<const Offer> offers,
                   std::span<const RankPlace> places) {
  isOffered = true;
  for (size_t position = 0; position < groupRanks.size(); ++position) {
    int rank = groupRanks[position];
    if (rank == world.getRank())
      view.rank = static_cast<int64_t>(position);
    // A process cannot open its own handles.
    if (places[rank].process != places[world.getRank()].process) {
      imported.push_back(cuda::make<cuda::ImportedMemory>(
          cuda::cudaIpcOpenMemHandle, offers[rank].handle,
          cudaIpcMemLazyEnablePeerAccess));
      view.inboxes[position] = static_cast<uint64_t *>(imported.back().get());
      continue;
    }
    view.inboxes[position] = offers[rank].address;
    if (auto theirs = static_cast<int>(places[rank].ordinal);
        theirs != ordinal &&
        !cuda::cudaDeviceEnablePeerAccess.unless(
            cudaErrorPeerAccessAlreadyEnabled, theirs, /*flags=*/0))
      cuda::cudaGetLastError.unchecked();
  }
  view.waiting = reinterpret_cast<uint64_t *>(&getSignals().waiting);
  view.stop = reinterpret_cast<int64_t *>(&getSignals().stop);
}

void Inboxes::reset(uint32_t round, cudaStream_t stream) {
  getSignals().waiting = 0;
  getSignals().stop = 0;
  view.tickets = uint64_t{round} << 32;
  std::vector<uint64_t> slot(DTENSOR_SLOT_WORDS, uint64_t{round - 1} << 32);
  int failed = statusOf([&] {
    cuda::cudaMemcpyAsync(deviceView.get(), &view, sizeof(view),
                          cudaMemcpyHostToDevice, stream);
    for (size_t i = 0; i < 2 * groupRanks.size(); ++i)
      cuda::cudaMemcpyAsync(view.inboxes[view.rank] + i * DTENSOR_SLOT_WORDS,
                            slot.data(), slotBytes, cudaMemcpyHostToDevice,
                            stream);
  });
  cuda::cudaStreamSynchronize(stream);
  if (failed)
    fail(lastError);
}
