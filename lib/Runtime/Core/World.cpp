//===- World.cpp - The ranks of one mesh ----------------------------------===//

#include "Core/World.h"

#include "Support/Error.h"
#include "Support/Process.h"

#include <algorithm>
#include <array>
#include <numeric>

using namespace dtensor::runtime;

std::vector<int64_t>
dtensor::runtime::coordinatesIn(std::span<const int64_t> mesh, int64_t rank) {
  std::vector<int64_t> coordinates(mesh.size());
  for (size_t axis = mesh.size(); axis-- > 0; rank /= mesh[axis])
    coordinates[axis] = rank % mesh[axis];
  return coordinates;
}

std::vector<std::vector<int>>
dtensor::runtime::groupsAlong(std::span<const int64_t> mesh,
                              std::span<const size_t> axes) {
  std::vector<std::vector<int>> groups;
  int64_t size =
      std::reduce(mesh.begin(), mesh.end(), int64_t{1}, std::multiplies());
  for (int rank = 0; rank < size; ++rank) {
    std::vector<int64_t> coordinates = coordinatesIn(mesh, rank);
    size_t group = 0;
    for (size_t axis = 0; axis < mesh.size(); ++axis)
      if (std::ranges::count(axes, axis) == 0)
        group = group * mesh[axis] + coordinates[axis];
    groups.resize(std::max(groups.size(), group + 1));
    groups[group].push_back(rank);
  }
  return groups;
}

static size_t findGroup(const std::vector<std::vector<int>> &groups, int rank) {
  auto hasRank = [&](const std::vector<int> &group) {
    return std::ranges::binary_search(group, rank);
  };
  return std::ranges::find_if(groups, hasRank) - groups.begin();
}

std::vector<int> dtensor::runtime::groupOf(std::span<const int64_t> mesh,
                                           std::span<const size_t> axes,
                                           int rank) {
  std::vector<std::vector<int>> groups = groupsAlong(mesh, axes);
  return groups[findGroup(groups, rank)];
}

World::World(const std::string &id, int64_t size, int64_t rank, Seconds timeout,
             const DTensorNetwork *network, const DTensorStore *store)
    : peers(id, size, rank, timeout, network, store) {
  everyone = &getCommunicator({{size}}, {{size_t{0}}});
}

std::string World::makeId() {
  static std::atomic<int> count = 0;
  return concat(getProcessToken(), "-", ++count);
}

std::unique_ptr<World> World::makeSolitary() {
  // With no other rank, no wait is too long.
  return std::make_unique<World>(makeId(), 1, 0, Seconds::max());
}

void World::setFailureHandler(FailureHandler handler) {
  std::lock_guard lock(handlerMutex);
  failureHandler = std::move(handler);
}

World::FailureHandler World::getFailureHandler() {
  std::lock_guard lock(handlerMutex);
  return failureHandler;
}

std::string World::shareProblem(const std::string &ours) {
  std::vector<char> failed = gather(char{!ours.empty()});
  size_t rank = std::ranges::find(failed, 1) - failed.begin();
  if (rank == failed.size())
    return "";
  std::array<char, 1024> message = {};
  ours.copy(message.data(), message.size() - 1);
  message = gather(message)[rank];
  return ours.empty() ? concat(message.data(), ", on ", peers.nameOf(rank))
                      : ours;
}

void World::together(const std::function<void()> &body) {
  std::string problem =
      shareProblem(statusOf(std::cref(body)) ? lastError : "");
  if (!problem.empty())
    fail(problem);
}

Communicator &World::getCommunicator(std::span<const int64_t> mesh,
                                     std::span<const size_t> axes) {
  std::vector<std::vector<int>> groups = groupsAlong(mesh, axes);
  auto known = communicators.find(groups.front());
  if (known != communicators.end())
    return known->second;
  size_t bytes = Communicator::bytesFor(groups.front().size());
  size_t mine = findGroup(groups, getRank());
  size_t offset = peers.reserve(groups.size() * bytes) + mine * bytes;
  try {
    return communicators
        .try_emplace(groups.front(), peers, groups[mine], offset)
        .first->second;
  } catch (const std::exception &error) {
    peers.abort(error.what());
  }
}
