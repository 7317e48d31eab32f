//===- Instance.cpp - A program on one rank -------------------------------===//

#include "Instance.h"

#include "Error.h"

#include <algorithm>

using namespace dtensor::runtime;

Instance::Instance(const Program &program, World *givenWorld)
    : program(program), world(givenWorld),
      workspaceBytes(getManifest().workspaceBytes),
      extents(getManifest().numSymbolicExtents) {
  const Manifest &manifest = getManifest();
  int size = world ? world->getSize() : 1;
  if (size != manifest.numRanks)
    fail("the program is for ", manifest.numRanks, " ranks, but the world has ",
         size);
  if (!world && !manifest.groups.empty()) {
    ownWorld = World::makeSolitary();
    world = ownWorld.get();
  }
  coordinates = coordinatesIn(manifest.mesh, world ? world->getRank() : 0);

  // Ranks' programs may differ, in the bodies of local_maps.
  if (size > 1) {
    std::lock_guard lock(getMutex());
    sharesChecks =
        std::ranges::count(world->gather(char{manifest.hasChecks()}), 1) > 0;
  }
}

void Instance::setSizes(std::span<const int64_t> newSizes) {
  std::lock_guard lock(getMutex());
  workspaceBytes = program.measure(newSizes, extents);
  sizes.assign(newSizes.begin(), newSizes.end());
}

DTensorFrame Instance::makeFrame(std::span<void *const> buffers) const {
  const Manifest &manifest = getManifest();
  if (buffers.size() != manifest.numArguments + manifest.numResults)
    fail("the program has ", manifest.numArguments, " arguments and ",
         manifest.numResults, " results, but got ", buffers.size(), " buffers");
  if (sizes.size() != manifest.sizes.size())
    fail("the program has symbolic sizes; call dtensorInstanceSetSizes first");
  DTensorFrame frame = {};
  frame.buffers = buffers.data();
  frame.sizes = sizes.data();
  frame.coordinates = coordinates.data();
  frame.runtime = const_cast<Instance *>(this);
  frame.failedSite = -1;
  return frame;
}

void Instance::beginStage(int64_t stage) {
  if (int32_t status = stageHandler ? stageHandler(stageData, stage) : 0)
    fail("the stage handler returned ", status);
}

void Instance::runFallback(int64_t id, std::span<const DTensorBuffer> buffers) {
  if (!handler)
    fail("the program has an op that runs through PyTorch, and no fallback "
         "handler is set");
  if (int32_t status =
          handler(handlerData, id, buffers.data(), std::ssize(buffers)))
    fail("the fallback handler returned ", status);
}
