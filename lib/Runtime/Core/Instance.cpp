//===- Instance.cpp - A program on one rank -------------------------------===//

#include "Core/Instance.h"

#include "Core/Agreement.h"
#include "Support/Error.h"

#include <algorithm>
#include <cstring>

using namespace dtensor::runtime;

Instance::Instance(const Program &program, World *givenWorld)
    : program(program), world(givenWorld),
      workspaceBytes(getManifest().workspaceBytes),
      extents(getManifest().numSymbolicExtents), bufferChecker(getManifest()) {
  const Manifest &manifest = getManifest();
  int size = world ? world->getSize() : 1;
  if (size != manifest.numRanks)
    refuse(concat("the program is for ", manifest.numRanks,
                  " ranks, but the world has ", size));
  if (!world && !manifest.groups.empty()) {
    ownWorld = World::makeSolitary();
    world = ownWorld.get();
  }
  coordinates = coordinatesIn(manifest.mesh, world ? world->getRank() : 0);
  bufferChecker.resize(coordinates, extents);

  if (size > 1) {
    std::lock_guard lock(getMutex());
    requireSameCollectives(*world, manifest);
    number = world->takeNumber();
    describeIntent();
    sharesChecks =
        std::ranges::count(world->gather(char{manifest.hasChecks()}), 1) > 0;
  }
}

void Instance::setSizes(std::span<const int64_t> newSizes) {
  std::lock_guard lock(getMutex());
  // If `measure` fails, the instance must be left with no sizes. Otherwise the
  // next run would take buffers for the new sizes to have the old ones.
  sizes.clear();
  workspaceBytes = program.measure(newSizes, extents, regions.resize());
  bufferChecker.resize(coordinates, extents);
  sizes.assign(newSizes.begin(), newSizes.end());
  describeIntent();
}

int64_t Instance::getRegionBytes(int64_t index) {
  std::lock_guard lock(getMutex());
  return regions.getBytes(index);
}

void Instance::provideRegion(int64_t index, void *memory, int64_t bytes) {
  std::lock_guard lock(getMutex());
  regions.provide(index, memory, bytes);
}

void Instance::describeIntent() {
  intent.assign("runs program ").append(std::to_string(number));
  for (size_t i = 0; i < sizes.size(); ++i)
    intent.append(i == 0 ? " with " : ", ")
        .append(getManifest().sizes[i].name.c_str())
        .append(" = ")
        .append(std::to_string(sizes[i]));
}

std::span<const std::string> Instance::handshake() {
  if (!world || world->getSize() == 1)
    return {};
  try {
    return agree(*world, intent, note);
  } catch (const Disagreement &) {
    throw;
  } catch (const std::exception &error) {
    if (getManifest().collectives.empty())
      throw;
    // Blame the program's first collective. Without the handshake, that is
    // where the rank would have waited.
    const Site &first = getManifest().collectives.front().site;
    fail(first.locate(concat(first.what, " cannot start: ", error.what())));
  }
}

void Instance::compareReplicas(std::span<const DTensorReplica> newReplicas,
                               std::span<const uint64_t> newStamps) {
  std::lock_guard lock(getMutex());
  replicas = std::make_shared<const std::vector<Replica>>(
      readReplicas(getManifest(), newReplicas));
  stamps = getManifest().numRanks > 1 ? newStamps : newStamps.first(0);
}

std::vector<Suspect>
Instance::findSuspects(const Stated<uint64_t> &words,
                       std::span<void *const> buffers) const {
  std::vector<Suspect> suspects;
  for (size_t i = 0; i < stamps.size(); ++i) {
    const Replica &replica = (*replicas)[i];
    bool isEqual = true;
    for (int rank = 0; rank < world->getSize(); ++rank) {
      uint64_t word = words.get(rank, i);
      isEqual &= word != 0 && word == words.get(replica.firstHolders[rank], i);
    }
    if (isEqual)
      continue;
    auto count = static_cast<int64_t>(
        getBytes(replica) /
        getManifest().tensors[replica.argument].elementBytes);
    suspects.push_back(
        {&replica, {buffers[replica.argument], count, replica.type}});
  }
  return suspects;
}

void Instance::refuse(const std::string &reason) {
  if (world && world->getSize() > 1) {
    // The other ranks are waiting in the handshake for this run. Unless this
    // rank joins it, they would pair their run with its next one.
    std::lock_guard lock(getMutex());
    agree(*world, concat("is refused (", reason, ")"));
  }
  fail(reason);
}

DTensorFrame Instance::makeFrame(std::span<void *const> buffers) {
  if (sizes.size() != getManifest().sizes.size())
    refuse(
        "the program has symbolic sizes; call dtensorInstanceSetSizes first");
  if (statusOf([&] { bufferChecker.check(buffers, hasStageHandler()); }))
    refuse(std::string(lastError));
  return makeUncheckedFrame(buffers);
}

DTensorFrame Instance::makeUncheckedFrame(std::span<void *const> buffers) {
  DTensorFrame frame = {};
  frame.buffers = buffers.data();
  frame.sizes = sizes.data();
  frame.coordinates = coordinates.data();
  frame.runtime = const_cast<Instance *>(this);
  frame.failedSite = -1;
  return frame;
}

DTensorAttention Instance::upgrade(const DTensorAttention *call) const {
  DTensorAttention whole = {};
  std::memcpy(&whole, call,
              getManifest().format == 1
                  ? offsetof(DTensorAttention, narrowGradients)
                  : sizeof(whole));
  return whole;
}

void Instance::beginStage(int64_t stage) {
  if (stageHandler)
    callHandler("stage", stageHandler, stageData, stage);
}

void Instance::runFallback(int64_t id, std::span<const DTensorBuffer> buffers) {
  if (!handler)
    fail("the program has an op that runs through PyTorch, and no fallback "
         "handler is set");
  callHandler("fallback", handler, handlerData, id, buffers.data(),
              std::ssize(buffers));
}
