//===- GpuReplicas.cpp - Comparing replicas on a GPU ----------------------===//

#include "CUDA/GpuReplicas.h"

#include "Core/Agreement.h"

#include <bit>

using namespace dtensor::runtime;

/// How many blocks share a tensor. Each writes a part of its fingerprint.
static int64_t countParts(const Suspect &suspect) {
  constexpr int64_t perThread = 32, most = 512;
  return std::min(countBlocks(ceilDiv(suspect.held.count, perThread)), most);
}

GpuReplicas::Mailbox GpuReplicas::takeMailbox(int64_t parts) {
  auto fitting = std::ranges::find_if(
      spare, [&](const Mailbox &each) { return each.capacity >= parts; });
  if (fitting != spare.end()) {
    Mailbox taken = std::move(*fitting);
    spare.erase(fitting);
    return taken;
  }
  size_t capacity = std::bit_ceil(std::max<size_t>(parts, 256));
  return {cuda::make<cuda::HostMemory>(cuda::cudaHostAlloc,
                                       capacity * sizeof(Fingerprint),
                                       cudaHostAllocMapped),
          static_cast<int64_t>(capacity), cuda::makeEvent()};
}

void GpuReplicas::begin(std::shared_ptr<const std::vector<Replica>> replicas,
                        std::vector<Suspect> suspects, cudaStream_t stream) {
  int64_t parts = 0;
  for (const Suspect &suspect : suspects) {
    parts += countParts(suspect);
    if (suspect.replica->role == DTENSOR_GRADIENT)
      tolerance.beginTraining();
  }
  Mailbox mailbox = takeMailbox(parts);
  kernels::Fingerprints launch = {};
  launch.parts = static_cast<Fingerprint *>(mailbox.parts.get());
  for (size_t next = 0; next < suspects.size();) {
    int64_t blocks = 0;
    for (int i = 0; i < launch.maxTensors && next < suspects.size(); ++i) {
      launch.tensors[i] = suspects[next].held;
      launch.endBlocks[i] = blocks += countParts(suspects[next++]);
    }
    KernelLaunch{libraries.getKernel(Kernel::TakeFingerprints), blocks,
                 kernels::blockThreads}
        .issue(asWords(launch), stream);
    launch.parts += blocks;
  }
  cuda::cudaEventRecord(mailbox.written.get(), stream);
  pending.push_back(
      {std::move(replicas), std::move(suspects), std::move(mailbox)});
}

void GpuReplicas::stateFingerprints(const Comparison &comparison) {
  auto *part = static_cast<const Fingerprint *>(comparison.mailbox.parts.get());
  for (const Suspect &suspect : comparison.suspects) {
    Fingerprint whole = {};
    whole.count = suspect.held.count;
    for (int64_t left = countParts(suspect); left > 0; --left)
      whole.add(*part++);
    state<Fingerprint>(note, {&whole, 1});
  }
}

void GpuReplicas::finish(bool waits, bool isOwn) {
  if (pending.empty())
    return;
  world.getPeers().checkNotAborted();
  // The note has the number of finished comparisons, and their fingerprints.
  size_t finished = 0;
  auto findFinished = [&] {
    for (; finished < pending.size(); ++finished) {
      cudaEvent_t written = pending[finished].mailbox.written.get();
      if (waits)
        cuda::cudaEventSynchronize(written);
      else if (!cuda::cudaEventQuery.unless(cudaErrorNotReady, written))
        break;
    }
  };
  if (statusOf(findFinished))
    world.getPeers().abort(std::string(lastError));
  note.clear();
  state<size_t>(note, {&finished, 1});
  for (size_t i = 0; i < finished; ++i)
    stateFingerprints(pending[i]);

  static const std::string intent = "compares replicas";
  std::span<const std::string> all = agree(world, intent, note);
  for (size_t rank = 0; rank < all.size(); ++rank)
    finished = std::min(finished, Stated<size_t>(all).get(rank, 0));
  Stated<Fingerprint> fingerprints(all, sizeof(finished));
  std::string problem;
  for (size_t index = 0; finished > 0; --finished) {
    std::string_view when =
        isOwn && pending.size() == 1 ? "" : " in a call that has already run";
    for (const Suspect &suspect : pending.front().suspects)
      if (problem.empty())
        problem = tolerance.judge(*suspect.replica, fingerprints, index++,
                                  world.getPeers(), when);
    spare.push_back(std::move(pending.front().mailbox));
    pending.pop_front();
  }
  if (!problem.empty())
    throw Disagreement(problem);
}
