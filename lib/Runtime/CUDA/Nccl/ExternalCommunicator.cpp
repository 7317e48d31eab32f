//===- ExternalCommunicator.cpp - Adopting an NCCL communicator -----------===//

#include "CUDA/Nccl/ExternalCommunicator.h"

#include "CUDA/Device.h"

#include <algorithm>

using namespace dtensor::runtime;

static int ask(const char *query, ncclComm_t communicator) {
  int answer = 0;
  cuda::Function<ncclResult_t(ncclComm_t, int *)>{query}(communicator, &answer);
  return answer;
}

/// Checks the communicator, and returns the rank in the world of each of its
/// ranks.
static std::vector<int> getGroupRanks(World &world,
                                      const DTensorLoan &external) {
  std::string subject = concat("the communicator of rank ", world.getRank());
  if (!external.communicator)
    fail(subject, " is null");
  // A non-blocking communicator answers no query while a call is in progress.
  if (ncclResult_t status = NcclGate().awaitCompletion(external.communicator))
    fail(subject, " has failed: ", cuda::describe("nccl", status));
  if (int theirs = ask("ncclCommCuDevice", external.communicator),
      ours = Device::of(world).getOrdinal();
      theirs != ours)
    fail(subject, " is on GPU ", theirs, ", but its programs on GPU ", ours);
  int size = ask("ncclCommCount", external.communicator);
  if (size > world.getSize() || (!external.ranks && size < world.getSize()))
    fail(subject, " has ", size, " ranks, but the world has ", world.getSize());

  std::vector<int> groupRanks;
  for (int i = 0; i < size; ++i) {
    int64_t rank = external.ranks ? external.ranks[i] : i;
    if (rank >= world.getSize() || rank <= (i > 0 ? groupRanks.back() : -1))
      fail("the ranks of ", subject, " must be the world's, ascending, but ",
           "number ", i, " is ", rank);
    groupRanks.push_back(static_cast<int>(rank));
  }
  if (int position = ask("ncclCommUserRank", external.communicator);
      groupRanks[position] != world.getRank())
    fail(subject, " has it at position ", position, ", which is that of rank ",
         groupRanks[position]);
  return groupRanks;
}

/// Fails on all ranks unless their groups are disjoint and of one size, as the
/// groups along a mesh axis are.
static void checkGroups(World &world, const std::vector<int> &groupRanks) {
  struct Group {
    int first;
    size_t size;
  };
  std::vector<Group> groups =
      world.gather(Group{groupRanks[0], groupRanks.size()});
  world.together([&] {
    for (int rank = 0; rank < world.getSize(); ++rank)
      if (groups[rank].size != groupRanks.size() ||
          (groups[rank].first == groupRanks[0]) !=
              std::ranges::binary_search(groupRanks, rank))
        fail("ranks ", world.getRank(), " and ", rank,
             " pass communicators whose groups overlap or differ in size");
  });
}

void dtensor::runtime::adoptCommunicator(World &world,
                                         const DTensorLoan &external) {
  std::lock_guard lock(world.getMutex());
  std::vector<int> groupRanks;
  world.together([&] {
    Device::of(world).checkNotAborted();
    groupRanks = getGroupRanks(world, external);
    if (Device::of(world).getCommunicators().has(groupRanks))
      fail("rank ", world.getRank(), " has a communicator for this group ",
           "already; pass each one once, before any instance needs it");
  });
  checkGroups(world, groupRanks);
  World::FailureHandler abort;
  if (external.onFailure)
    abort = std::bind_front(external.onFailure, external.userData,
                            external.communicator);
  Device::of(world).getCommunicators().adopt(groupRanks, external.communicator,
                                             abort);
}
