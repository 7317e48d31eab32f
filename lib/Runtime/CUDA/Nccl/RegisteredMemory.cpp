//===- RegisteredMemory.cpp - Memory for symmetric kernels ----------------===//

#include "CUDA/Nccl/RegisteredMemory.h"

#include "Core/Agreement.h"

#include <algorithm>
#include <ranges>

using namespace dtensor::runtime;

/// ncclMemAlloc rounds up to this on current GPUs.
static constexpr size_t granularity = 2 << 20;
/// The block is never given back, so one run of unusual size must not set it.
static constexpr size_t maxRegionBytes = size_t{1} << 30;

//===----------------------------------------------------------------------===//
// RegisteredMemory
//===----------------------------------------------------------------------===//

static void deregister(const std::map<ncclComm_t, ncclWindow_t> &windows) {
  for (auto [communicator, window] : windows)
    guarded::call<cuda::ncclCommWindowDeregister>(communicator, window);
}

RegisteredMemory::~RegisteredMemory() {
  if (windows.empty())
    return;
  // Destroying a communicator does not release the memory of its windows. After
  // a failure `beginRun` refuses, since the communicators may be gone.
  statusOf([&] {
    cuda::DeviceScope scope(ordinal);
    nccl.beginRun(idleStream);
    statusOf([&] { deregister(windows); });
    nccl.endRun(idleStream);
  });
}

bool RegisteredMemory::holdsOnAllRanks(bool holds) {
  return std::ranges::count(world.gather(char{holds}), 0) == 0;
}

std::optional<RegisteredMemory::Windows>
RegisteredMemory::addWindows(void *memory, size_t size,
                             std::span<const ncclComm_t> communicators) {
  // A second try would skip the part of NCCL's set-up that has failed.
  if (refusedBytes == 0)
    return std::nullopt;
  Windows added;
  bool succeeded = true;
  // Go on after a failure, since the ranks of the next group wait for this one.
  for (ncclComm_t communicator : communicators) {
    ncclWindow_t window = nullptr;
    if (guarded::call<cuda::ncclCommWindowRegister>(
            communicator, memory, size, &window, NCCL_WIN_COLL_SYMMETRIC))
      succeeded = false;
    else
      added[communicator] = window;
  }
  if (holdsOnAllRanks(succeeded))
    return added;
  refusedBytes = 0;
  deregister(added);
  return std::nullopt;
}

void RegisteredMemory::prepare(size_t needed, bool mayGrow,
                               std::span<const ncclComm_t> communicators,
                               cudaStream_t stream) {
  if (needed <= bytes) {
    std::vector<ncclComm_t> missing;
    for (ncclComm_t communicator : communicators)
      if (!windows.contains(communicator))
        missing.push_back(communicator);
    // If this fails, the block is ordinary memory to those communicators.
    windows.merge(addWindows(block.get(), bytes, missing).value_or(Windows()));
    return;
  }

  size_t size = std::max(needed, mayGrow ? bytes + bytes / 4 : 0);
  size = (size + granularity - 1) / granularity * granularity;
  cuda::NcclMemory larger;
  statusOf(
      [&] { larger = cuda::make<cuda::NcclMemory>(cuda::ncclMemAlloc, size); });
  std::optional<Windows> added;
  if (holdsOnAllRanks(larger != nullptr))
    added = addWindows(larger.get(), size, communicators);
  if (!added) {
    refusedBytes = std::min(refusedBytes, needed);
    return;
  }
  // `stream` comes after all earlier runs. A symmetric kernel ends only when
  // the other ranks are done with this one's memory.
  if (block)
    cuda::cudaStreamSynchronize(stream);
  deregister(std::exchange(windows, std::move(*added)));
  block = std::move(larger);
  bytes = size;
  ++version;
}

//===----------------------------------------------------------------------===//
// RegisteredRegion
//===----------------------------------------------------------------------===//

RegisteredRegion::RegisteredRegion(RegisteredMemory &memory,
                                   const Manifest &manifest,
                                   const Regions &regions, void *const *table)
    : memory(memory), regions(regions),
      hasSymbolicSizes(!manifest.sizes.empty()) {
  World &world = memory.world;
  auto isRemote = [&](int rank) {
    return world.getPeers().getNetworkTo(rank) != nullptr;
  };
  // NCCL has no symmetric kernels across hosts. On an external communicator,
  // windows must come and go in the same order on all ranks, and we cannot
  // order ours with the caller's.
  for (size_t i = 0; i < manifest.groups.size(); ++i) {
    auto *communicator = static_cast<ncclComm_t>(table[i]);
    std::vector<int> ranks =
        groupOf(manifest.mesh, manifest.groups[i], world.getRank());
    if (ranks.size() > 1 && std::ranges::none_of(ranks, isRemote) &&
        !memory.nccl.isExternal(communicator) &&
        std::ranges::count(communicators, communicator) == 0)
      communicators.push_back(communicator);
  }

  auto region = std::ranges::find_if(
      manifest.regions, [](auto &each) { return !each.offsets.empty(); });
  std::string ours = region == manifest.regions.end() ? "" : region->offsets;
  auto isOurs = [&](const std::string &each) { return getNote(each) == ours; };
  if (std::ranges::all_of(agree(world, "plans registered memory", ours),
                          isOurs) &&
      !ours.empty() && !memory.holdsOnAllRanks(communicators.empty()))
    index = region - manifest.regions.begin();
}

RegisteredRegion::Place
RegisteredRegion::choose(cudaStream_t stream,
                         Regions::Addresses &addresses) const {
  // A run that a handler makes would overwrite the outer run's buffers.
  if (index < 0 || memory.isInUse)
    return Place::Workspace;
  size_t needed = regions.getBytes(index);
  if (needed < DTENSOR_MIN_REGISTERED_BYTES || needed > maxRegionBytes ||
      (needed > memory.bytes && needed >= memory.refusedBytes))
    return Place::Workspace;
  // The caller may launch its graph beside another run, or after the block has
  // been replaced.
  cuda::DeviceScope scope(memory.ordinal);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cuda::cudaStreamIsCapturing(stream, &status);
  if (status != cudaStreamCaptureStatusNone)
    return Place::Workspace;
  if (needed > memory.bytes || version != memory.version)
    return Place::Undecided;
  addresses[index] = memory.block.get();
  return Place::Block;
}

void RegisteredRegion::use(Place place, cudaStream_t stream,
                           Regions::Addresses &addresses,
                           const std::function<void()> &body) {
  if (place == Place::Undecided) {
    size_t needed = regions.getBytes(index);
    // The other ranks could not tell how far this one has come.
    if (statusOf([&] {
          memory.prepare(needed, hasSymbolicSizes, communicators, stream);
        }))
      memory.world.getPeers().abort(std::string(lastError));
    if (needed <= memory.bytes)
      version = memory.version;
    place = choose(stream, addresses);
  }
  if (place != Place::Block)
    return body();
  memory.isInUse = true;
  try {
    body();
  } catch (...) {
    memory.isInUse = false;
    throw;
  }
  memory.isInUse = false;
}
