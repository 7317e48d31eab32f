//===- Instance.cpp - A program on one rank -------------------------------===//

#include "Instance.h"

#include "Error.h"
#include "HostNccl.h"

#include <algorithm>
#include <array>
#include <random>

using namespace dtensor::runtime;

static Mapping allocateWorkspace(size_t bytes) {
  static_assert(DTENSOR_WORKSPACE_ALIGNMENT <= 4096, "pages align it");
  if (bytes == 0)
    return {};
  void *data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED)
    fail("cannot allocate a workspace of ", bytes, " bytes: ", describeErrno());
  madvise(data, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte *>(data), Unmap{bytes}};
}

template <typename T>
static std::vector<T> gatherFromAll(World &world, const T &ours) {
  std::vector<T> all(world.getSize());
  world.getEveryone().allGather(reinterpret_cast<const std::byte *>(&ours),
                                reinterpret_cast<std::byte *>(all.data()),
                                sizeof(T), ncclUint8);
  return all;
}

Instance::Instance(const Program &program, World *givenWorld)
    : program(program), world(givenWorld) {
  const Manifest &manifest = program.getManifest();
  if (manifest.isForGpu)
    fail("this runtime loads GPU programs but cannot run them; compile the "
         "graph with --target=cpu");
  int size = world ? world->getSize() : 1;
  if (size != manifest.numRanks)
    fail("the program is for ", manifest.numRanks, " ranks, but the world has ",
         size);
  if (!world && !manifest.groups.empty()) {
    ownWorld = std::make_unique<World>(
        concat(getpid(), "-", std::random_device()()), 1, 0, Seconds(1));
    world = ownWorld.get();
  }

  coordinates = coordinatesIn(manifest.mesh, world ? world->getRank() : 0);
  for (const std::vector<size_t> &axes : manifest.groups) {
    std::lock_guard lock(world->getMutex());
    communicators.push_back(&world->getCommunicator(manifest.mesh, axes));
  }
  extents.resize(manifest.numSymbolicExtents);
  if (manifest.sizes.empty())
    setSizes({});

  // Ranks' programs may differ, in the bodies of local_maps.
  if (size > 1) {
    std::lock_guard lock(world->getMutex());
    bool hasChecks = std::ranges::any_of(manifest.sites, [&](const Site &site) {
      return std::ranges::count(manifest.imports, site.what) == 0;
    });
    sharesChecks =
        std::ranges::count(gatherFromAll(*world, char{hasChecks}), 1) > 0;
  }
}

void Instance::setSizes(std::span<const int64_t> newSizes) {
  std::lock_guard lock(world ? world->getMutex() : mutex);
  size_t bytes = program.measure(newSizes, extents);
  if (bytes > workspaceBytes) {
    // Lengths often grow by one in each call.
    bytes = std::max(bytes, workspaceBytes + workspaceBytes / 2);
    workspace = allocateWorkspace(bytes);
    workspaceBytes = bytes;
  }
  sizes.assign(newSizes.begin(), newSizes.end());
}

void Instance::run(void *const *buffers, int64_t numBuffers) {
  const Manifest &manifest = program.getManifest();
  if (static_cast<size_t>(numBuffers) !=
      manifest.numArguments + manifest.numResults)
    fail("the program has ", manifest.numArguments, " arguments and ",
         manifest.numResults, " results, but got ", numBuffers, " buffers");

  std::lock_guard lock(world ? world->getMutex() : mutex);
  if (sizes.size() != manifest.sizes.size())
    fail("the program has symbolic sizes; call dtensorInstanceSetSizes first");
  DTensorFrame frame = {};
  frame.buffers = buffers;
  frame.sizes = sizes.data();
  frame.workspace = workspace.get();
  frame.constants = program.getConstants();
  frame.coordinates = coordinates.data();
  frame.communicators = communicators.data();
  frame.runtime = this;
  frame.failedSite = -1;
  bool endedEarly = program.call(frame) != 0;
  auto index = static_cast<size_t>(frame.failedSite);
  if (endedEarly)
    reportFailedCall(index);
  std::string failedCheck;
  if (frame.failedSite != -1)
    failedCheck = getSite(index).locate(getSite(index).what);
  if (sharesChecks)
    failedCheck = shareFailedCheck(failedCheck);
  if (!failedCheck.empty())
    fail(failedCheck);
}

Site Instance::getSite(size_t index) const {
  const std::vector<Site> &sites = program.getManifest().sites;
  return index < sites.size() ? sites[index] : Site{"the program", {}, {}};
}

/// The bad data has gone into every rank's results, so all must fail.
std::string Instance::shareFailedCheck(const std::string &ours) {
  std::vector<char> failed = gatherFromAll(*world, char{!ours.empty()});
  size_t rank = std::ranges::find(failed, 1) - failed.begin();
  if (rank == failed.size())
    return "";
  std::array<char, 1024> message = {};
  ours.copy(message.data(), message.size() - 1);
  message = gatherFromAll(*world, message)[rank];
  return ours.empty() ? concat(message.data(), ", on rank ", rank) : ours;
}

void Instance::reportFailedCall(size_t index) {
  Site site = getSite(index);
  // Every function that a CPU program imports leaves its reason in lastError.
  std::string message = site.locate(concat(site.what, " failed: ", lastError));
  host::abandonGroup();
  if (world)
    world->reportFailure(index);
  fail(message);
}

void Instance::runFallback(int64_t id, const DTensorBuffer *buffers,
                           int64_t numBuffers) const {
  if (!handler)
    fail("the program has an op that runs through PyTorch, and no fallback "
         "handler is set");
  if (int32_t status = handler(handlerData, id, buffers, numBuffers))
    fail("the fallback handler returned ", status);
}
