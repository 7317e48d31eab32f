//===- World.cpp - The ranks of one mesh, on one host ---------------------===//

#include "World.h"

#include "Error.h"

#include <algorithm>

using namespace dtensor::runtime;

std::vector<int64_t>
dtensor::runtime::coordinatesIn(std::span<const int64_t> mesh, int64_t rank) {
  std::vector<int64_t> coordinates(mesh.size());
  for (size_t axis = mesh.size(); axis-- > 0; rank /= mesh[axis])
    coordinates[axis] = rank % mesh[axis];
  return coordinates;
}

World::World(const std::string &id, int64_t size, int64_t rank, Seconds timeout)
    : peers(id, size, rank, timeout) {
  everyone = &getCommunicator({{size}}, {{size_t{0}}});
}

Communicator &World::getCommunicator(std::span<const int64_t> mesh,
                                     std::span<const size_t> axes) {
  // A rank's group is its row-major position along the other axes.
  auto groupOf = [&](int rank) {
    std::vector<int64_t> coordinates = coordinatesIn(mesh, rank);
    size_t group = 0;
    for (size_t axis = 0; axis < mesh.size(); ++axis)
      if (std::ranges::count(axes, axis) == 0)
        group = group * mesh[axis] + coordinates[axis];
    return group;
  };
  std::vector<std::vector<int>> groups(groupOf(getSize() - 1) + 1);
  for (int rank = 0; rank < getSize(); ++rank)
    groups[groupOf(rank)].push_back(rank);

  auto known = communicators.find(groups.front());
  if (known != communicators.end())
    return known->second;
  size_t bytes = Communicator::bytesFor(groups.front().size());
  size_t mine = groupOf(getRank());
  size_t offset = peers.reserve(groups.size() * bytes) + mine * bytes;
  try {
    return communicators
        .try_emplace(groups.front(), peers, groups[mine], offset)
        .first->second;
  } catch (const std::exception &error) {
    peers.abort(error.what());
  }
}

void World::reportFailure(size_t site) {
  // Ranks that fail alike do so at about the same time. A disagreement aborts
  // the world, and the caller has a better message for it.
  Seconds limit = std::min(peers.getTimeout(), Seconds(5));
  statusOf([&] { everyone->agreeOnFailure(site, limit); });
}
