//===- PeerProof.cpp - Comparing peer memory with NCCL --------------------===//

#include "CUDA/Peers/PeerProof.h"

#include "Support/Process.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <random>
#include <thread>
#include <tuple>

using namespace dtensor::runtime;
using namespace std::chrono_literals;

/// A round takes microseconds, or milliseconds if ranks take turns on one GPU.
static constexpr int64_t usualRounds = 4096, roundsOnSharedGpu = 32;
static constexpr int64_t maxRounds = 1 << 16;
static constexpr Seconds timeLimit = 5s;

int64_t dtensor::runtime::chooseProofRounds(bool sharesGpu) {
  const char *setting = std::getenv("DTENSOR_CUDA_PEER_ROUNDS");
  if (!setting || !*setting)
    return sharesGpu ? roundsOnSharedGpu : usualRounds;
  std::string_view text = setting;
  int64_t count = 0;
  if (std::from_chars(text.begin(), text.end(), count).ptr != text.end() ||
      count < 2 || count > maxRounds)
    fail("DTENSOR_CUDA_PEER_ROUNDS must be from 2 to ", maxRounds, ", not '",
         text, "'");
  return count;
}

/// Returns where each round's words begin, and where the last one's end. Most
/// rounds are short, and a few fill each set of slots.
static std::vector<int64_t> chooseOffsets(int64_t numRounds) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): all ranks must draw alike.
  std::mt19937 random;
  std::vector<int64_t> offsets = {0};
  for (int64_t i = 0; i < numRounds; ++i) {
    auto lines = static_cast<int64_t>(1 + random() % (1U << i % 9));
    offsets.push_back(offsets.back() +
                      (i % 2048 < 2046 ? 2 * lines : DTENSOR_SLOT_WORDS));
  }
  return offsets;
}

/// Returns words of which half are random. The others are what a link or a
/// protocol might treat specially, such as NaN and the rounds' numbers.
static std::vector<uint64_t> chooseTerms(std::span<const int64_t> offsets,
                                         uint32_t round, int rank) {
  std::mt19937 random(rank);
  std::vector<uint64_t> terms;
  terms.reserve(offsets.back());
  for (int64_t end : offsets.subspan(1)) {
    while (std::ssize(terms) < end) {
      auto bits = static_cast<uint32_t>(random());
      uint32_t oneBit = 1U << bits % 32;
      std::array<uint32_t, 12> hard = {0,          0xffffffff, 0x80000000,
                                       0x7fc00000, 0xaaaaaaaa, 0x55555555,
                                       0x80008000, oneBit,     ~oneBit,
                                       round,      round - 2,  round + 2};
      size_t choice = random() % (2 * hard.size());
      terms.push_back(choice < hard.size() ? hard[choice] : bits);
    }
    ++round;
  }
  return terms;
}

template <typename T>
static cuda::Memory upload(const std::vector<T> &values, cudaStream_t stream) {
  size_t bytes = values.size() * sizeof(T);
  auto memory = cuda::make<cuda::Memory>(cuda::cudaMalloc, bytes);
  cuda::cudaMemcpyAsync(memory.get(), values.data(), bytes,
                        cudaMemcpyHostToDevice, stream);
  cuda::cudaStreamSynchronize(stream);
  return memory;
}

PeerProof::PeerProof(World &world, Libraries &libraries,
                     NcclCommunicators &nccl, cudaStream_t stream,
                     Inboxes &inboxes, int64_t numRounds)
    : world(world), nccl(nccl), stream(stream), inboxes(inboxes),
      kernel(libraries.getKernel(Kernel::ProvePeers)),
      offsets(chooseOffsets(numRounds)) {
  // Loading the kernel at its launch would count towards the time limit.
  cudaFuncAttributes attributes;
  cuda::cudaFuncGetAttributes(&attributes, kernel);
  // The rounds' number wraps halfway.
  auto firstRound = static_cast<uint32_t>(-numRounds / 2);
  inboxes.reset(firstRound, stream);
  deviceOffsets = upload(offsets, stream);
  terms = upload(chooseTerms(offsets, firstRound, world.getRank()), stream);
  for (cuda::Memory *sums : {&ncclSums, &peerSums})
    *sums = cuda::make<cuda::Memory>(cuda::cudaMalloc,
                                     offsets.back() * sizeof(uint64_t));
}

PeerProof::~PeerProof() {
  if (!isBusy)
    return;
  // Freeing would wait for a communicator that may never be aborted.
  inboxes.getSignals().stop = 1;
  inboxes.keep();
  for (cuda::Memory *memory : {&deviceOffsets, &terms, &ncclSums, &peerSums})
    std::ignore = memory->release();
}

void PeerProof::awaitStream(Seconds limit) {
  using Clock = std::chrono::steady_clock;
  Clock::time_point begin = Clock::now(), checked = begin;
  while (!cuda::cudaStreamQuery.unless(cudaErrorNotReady, stream)) {
    std::this_thread::sleep_for(100us);
    if (Clock::now() - checked < 100ms)
      continue;
    checked = Clock::now();
    nccl.checkNotAborted();
    if (isInterrupted())
      fail(world.getPeers().nameOf(world.getRank()), " was interrupted");
    if (checked - begin > limit)
      inboxes.getSignals().stop = 1;
  }
}

void PeerProof::run(const std::function<void()> &enqueue, Seconds limit) {
  isBusy = true;
  if (statusOf([&] {
        nccl.beginRun(stream);
        int failed = statusOf(std::cref(enqueue));
        nccl.endRun(stream);
        if (failed)
          fail(lastError);
        awaitStream(limit);
      }))
    world.getPeers().abort(lastError +
                           "; that was while trying peer memory, which "
                           "DTENSOR_CUDA_PEERS=0 turns off");
  isBusy = false;
}

void PeerProof::sumOverNccl(ncclComm_t communicator) {
  // Sums of 64 bits are exact in any order, and no damage cancels by wrapping.
  run(
      [&] {
        if (ncclResult_t status = guarded::ncclAllReduce(
                terms.get(), ncclSums.get(), offsets.back(), ncclUint64,
                ncclSum, communicator, stream))
          fail("ncclAllReduce failed: ", cuda::describe("nccl", status));
      },
      Seconds::max());
}

std::vector<uint64_t> PeerProof::download(const cuda::Memory &memory) const {
  std::vector<uint64_t> values(offsets.back());
  cuda::cudaMemcpyAsync(values.data(), memory.get(),
                        values.size() * sizeof(uint64_t),
                        cudaMemcpyDeviceToHost, stream);
  cuda::cudaStreamSynchronize(stream);
  return values;
}

void PeerProof::sumOverPeers() {
  const std::vector<int> &groupRanks = inboxes.getGroupRanks();
  kernels::PeerProof parameter{inboxes.getDeviceView(),
                               std::ssize(groupRanks),
                               std::ssize(offsets) - 1,
                               static_cast<int64_t *>(deviceOffsets.get()),
                               static_cast<uint64_t *>(terms.get()),
                               static_cast<uint64_t *>(peerSums.get())};
  KernelLaunch launch{kernel, /*blocks=*/1, kernels::blockThreads};
  // The watchdog would take a longer wait for a failure of the world.
  Seconds limit = std::min(timeLimit, world.getPeers().getTimeout() / 2);
  run([&] { launch.issue(asWords(parameter), stream); }, limit);
  if (inboxes.getSignals().stop) {
    uint32_t sender = static_cast<uint32_t>(inboxes.getSignals().waiting) - 1;
    fail("after ", limit.count(), " s it was still waiting for words from ",
         sender < groupRanks.size()
             ? world.getPeers().nameOf(groupRanks[sender])
             : "its peers");
  }
  std::vector<uint64_t> ours = download(peerSums), theirs = download(ncclSums);
  int64_t same = std::ranges::mismatch(ours, theirs).in1 - ours.begin();
  if (same < std::ssize(ours))
    fail("a sum differs from NCCL's in round ",
         std::ranges::upper_bound(offsets, same) - offsets.begin(), " of ",
         parameter.numRounds);
}
