//===- PeerGroups.cpp - Which groups use peer memory ----------------------===//

#include "CUDA/Peers/PeerGroups.h"

#include "CUDA/Peers/PeerProof.h"

#include <algorithm>
#include <cstdio>
#include <ranges>

using namespace dtensor::runtime;

/// Programs begin just before the rounds' number wraps, so that no mistake
/// there can hide for hours.
static constexpr uint32_t firstRound = UINT32_MAX - 7;

namespace {
/// Thrown on all ranks alike when one cannot use peer memory.
struct Unusable : std::runtime_error {
  using runtime_error::runtime_error;
};
} // namespace

/// Calls `step` on every rank. If it fails on any, all throw `Unusable` with
/// the reason of the lowest. If it has aborted the world, they fail as usual.
static void attempt(World &world, const std::function<void()> &step) {
  std::string ours = statusOf(std::cref(step)) ? lastError : "";
  std::span<const std::string> all = world.rendezvous(ours);
  for (int rank = 0; rank < world.getSize(); ++rank)
    if (!all[rank].empty())
      throw Unusable(
          concat("on ", world.getPeers().nameOf(rank), ", ", all[rank]));
}

PeerGroups::~PeerGroups() {
  // The caller's graphs often outlive the world.
  if (order && order->hasCaptured())
    keep();
}

void PeerGroups::keep() {
  for (Verdict &verdict : std::views::values(verdicts))
    if (verdict.inboxes)
      verdict.inboxes->keep();
}

PeerGroups::Verdict PeerGroups::tryGroup(const std::vector<int> &groupRanks,
                                         NcclCommunicators &nccl,
                                         ncclComm_t communicator,
                                         cudaStream_t stream) {
  int ordinal = libraries.getOrdinal();
  auto inboxes = std::make_unique<Inboxes>(world, ordinal, groupRanks);
  bool isProving = false;
  try {
    RankPlace place = {};
    attempt(world, [&] {
      checkPeersAllowed(world, groupRanks);
      place = findOwnPlace(ordinal);
    });
    std::vector<RankPlace> places = world.gather(place);
    attempt(world, [&] { checkPeersReachable(world, groupRanks, places); });
    int64_t numRounds = 0;
    world.together(
        [&] { numRounds = chooseProofRounds(sharesGpu(world, places)); });
    numRounds = std::ranges::max(world.gather(numRounds));

    Inboxes::Offer offer = {};
    attempt(world, [&] { offer = inboxes->allocate(); });
    std::vector<Inboxes::Offer> offers = world.gather(offer);
    std::optional<PeerProof> proof;
    attempt(world, [&] {
      inboxes->open(offers, places);
      proof.emplace(world, libraries, nccl, stream, *inboxes, numRounds);
    });
    // NCCL's first call may take seconds, so it is a step of its own.
    attempt(world, [&] { proof->sumOverNccl(communicator); });
    isProving = true;
    attempt(world, [&] { proof->sumOverPeers(); });
    attempt(world, [&] {
      proof.reset();
      inboxes->reset(firstRound, stream);
      if (!order)
        order.emplace();
    });
  } catch (const Unusable &unusable) {
    if (isProving && world.getRank() == 0)
      std::fprintf(stderr,
                   "dtensor-mlir: peer memory fails its test, so small "
                   "collectives go through NCCL: %s\n",
                   unusable.what());
    return {nullptr, unusable.what()};
  }
  waits.add(*inboxes);
  return {std::move(inboxes), ""};
}

PeerProgram PeerGroups::prepare(const Manifest &manifest,
                                NcclCommunicators &nccl, cudaStream_t stream) {
  PeerProgram program;
  program.table.resize(manifest.groups.size());
  program.reasons.resize(manifest.groups.size());
  void *const *communicators = nccl.getTable(manifest);
  for (size_t group : manifest.peerGroups) {
    const std::vector<size_t> &axes = manifest.groups[group];
    std::vector<int> key = groupOf(manifest.mesh, axes, /*rank=*/0);
    if (!verdicts.contains(key))
      verdicts[key] =
          tryGroup(groupOf(manifest.mesh, axes, world.getRank()), nccl,
                   static_cast<ncclComm_t>(communicators[group]), stream);
    const Verdict &verdict = verdicts[key];
    program.reasons[group] = verdict.reason;
    if (verdict.inboxes)
      program.table[group] = verdict.inboxes->getDeviceView();
  }
  if (std::ranges::all_of(program.table, std::logical_not()))
    return program;
  std::vector<Site> sites;
  std::ranges::transform(manifest.collectives, std::back_inserter(sites),
                         &CollectiveRecord::site);
  program.sites = std::make_shared<std::vector<Site>>(std::move(sites));
  program.firstSite = waits.add(program.sites);
  return program;
}

void PeerGroups::runInTurn(const PeerProgram &program, cudaStream_t stream,
                           const std::function<void()> &body) {
  if (!program.sites || !order)
    return body();
  // The other ranks are about to wait for this one.
  if (statusOf([&] { order->begin(stream); }))
    world.getPeers().abort(std::string(lastError));
  try {
    body();
  } catch (...) {
    // A run that ended early may have rounds in flight too.
    statusOf([&] { order->end(stream); });
    throw;
  }
  if (statusOf([&] { order->end(stream); }))
    world.getPeers().abort(std::string(lastError));
}
