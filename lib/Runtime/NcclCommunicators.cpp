//===- NcclCommunicators.cpp - A world's NCCL communicators ---------------===//

#include "NcclCommunicators.h"

#include "Process.h"

#include <algorithm>
#include <cstdio>
#include <future>
#include <ranges>
#include <utility>

using namespace dtensor::runtime;
using namespace std::chrono_literals;

static constexpr auto pollingPeriod = 100ms;
/// A rank that ends its process may just have finished a little earlier.
static constexpr auto gracePeriod = 5s;

NcclCommunicators::NcclCommunicators(World &world, int ordinal)
    : world(world), ordinal(ordinal), thread([this] { watch(); }) {}

NcclCommunicators::~NcclCommunicators() {
  {
    std::lock_guard lock(mutex);
    isStopping = true;
  }
  stopped.notify_one();
  thread.join();
  if (failure.empty())
    for (ncclComm_t communicator : std::views::values(communicators))
      if (!borrowed.contains(communicator))
        cuda::ncclCommDestroy.unchecked(communicator);
}

/// ncclCommInitRank waits for ever for a rank that fails inside it, and there
/// is nothing to abort yet. So it gets a thread that can be left behind.
ncclComm_t NcclCommunicators::start(ncclUniqueId id, int size, int position) {
  std::packaged_task<ncclComm_t()> task([=, device = ordinal] {
    ncclComm_t communicator = nullptr;
    cuda::cudaSetDevice(device);
    cuda::ncclCommInitRank(&communicator, size, id, position);
    return communicator;
  });
  std::future<ncclComm_t> started = task.get_future();
  std::thread(std::move(task)).detach();
  const Peers &peers = world.getPeers();
  Clock::time_point begin = Clock::now();
  while (started.wait_for(pollingPeriod) != std::future_status::ready) {
    if (std::string reason = peers.findAbsence(); !reason.empty())
      fail(reason);
    if (isInterrupted())
      fail(peers.nameOf(world.getRank()), " was interrupted");
    if (Clock::now() - begin > peers.getTimeout())
      fail(peers.nameOf(world.getRank()), " timed out after ",
           peers.getTimeout().count(), " s starting a communicator");
  }
  return started.get();
}

ncclComm_t NcclCommunicators::getCommunicator(const std::vector<int> &members) {
  if (auto known = communicators.find(members); known != communicators.end())
    return known->second;

  ncclUniqueId id = {};
  world.together([&] {
    if (world.getRank() == members.front())
      cuda::ncclGetUniqueId(&id);
  });
  id = world.gather(id)[members.front()];
  auto position = std::ranges::find(members, world.getRank()) - members.begin();
  ncclComm_t communicator = nullptr;
  try {
    communicator =
        start(id, static_cast<int>(members.size()), static_cast<int>(position));
  } catch (const std::exception &error) {
    world.getPeers().abort(error.what());
  }
  std::lock_guard lock(mutex);
  return communicators[members] = communicator;
}

void NcclCommunicators::borrow(const std::vector<int> &members,
                               ncclComm_t communicator,
                               std::function<void(const char *)> abort) {
  std::lock_guard lock(mutex);
  if (!failure.empty())
    fail(failure);
  communicators[members] = communicator;
  borrowed[communicator] = std::move(abort);
}

void *const *NcclCommunicators::getTable(const Manifest &manifest) {
  checkNotAborted();
  std::vector<ncclComm_t> chosen;
  chosen.reserve(manifest.groups.size());
  for (const std::vector<size_t> &axes : manifest.groups)
    chosen.push_back(
        getCommunicator(groupOf(manifest.mesh, axes, world.getRank())));
  std::lock_guard lock(mutex);
  return tables.try_emplace(chosen, chosen.begin(), chosen.end())
      .first->second.data();
}

void NcclCommunicators::beginRun(cudaStream_t stream) {
  if (lastEnd && stream != lastStream)
    cuda::cudaStreamWaitEvent(stream, lastEnd, cudaEventWaitDefault);
}

void NcclCommunicators::endRun(cudaStream_t stream) {
  cuda::Event end;
  if (std::lock_guard lock(mutex); !spareEvents.empty()) {
    end = std::move(spareEvents.back());
    spareEvents.pop_back();
  }
  if (!end)
    end = cuda::makeEvent();
  // This blocks while the stream's queue is full, so it must not hold the lock.
  cuda::cudaEventRecord(end.get(), stream);
  lastStream = stream;
  lastEnd = end.get();
  std::lock_guard lock(mutex);
  runs.push_back({std::move(end), Clock::now()});
}

void NcclCommunicators::expectUnseenRuns() {
  std::lock_guard lock(mutex);
  if (!std::exchange(hasUnseenRuns, true))
    lastWithAllRanks = Clock::now();
}

void NcclCommunicators::checkNotAborted() {
  std::lock_guard lock(mutex);
  if (!failure.empty())
    world.getPeers().abort(failure);
}

void NcclCommunicators::poll() {
  for (ncclComm_t communicator : std::views::values(communicators)) {
    ncclResult_t status = ncclSuccess;
    cuda::ncclCommGetAsyncError(communicator, &status);
    if (status != ncclSuccess && status != ncclInProgress)
      fail("a collective failed: ", cuda::describe("nccl", status));
  }
  const Peers &peers = world.getPeers();
  if (std::string reason = peers.findFailure(); !reason.empty())
    fail(reason);
  if (hasUnseenRuns) {
    std::string reason = peers.findAbsence();
    if (reason.empty())
      lastWithAllRanks = Clock::now();
    else if (Clock::now() - lastWithAllRanks > gracePeriod)
      fail(reason);
  }

  for (; !runs.empty(); runs.pop_front()) {
    cudaError_t status = cuda::cudaEventQuery.unchecked(runs.front().end.get());
    if (status == cudaErrorNotReady || status == cudaErrorCudartUnloading)
      break;
    if (status != cudaSuccess)
      fail("the GPU failed: ", cuda::describe("cuda", status));
    spareEvents.push_back(std::move(runs.front().end));
    lastProgress = Clock::now();
  }
  if (runs.empty())
    return;
  Seconds waited = Clock::now() - std::max(lastProgress, runs.front().enqueued);
  if (std::string reason = waited > gracePeriod ? peers.findAbsence() : "";
      !reason.empty())
    fail(reason);
  if (waited > peers.getTimeout())
    fail(peers.nameOf(world.getRank()), " timed out after ",
         peers.getTimeout().count(), " s waiting for a run's collectives");
}

void NcclCommunicators::abortAll() {
  // As one group, since each abort waits for the kernels that others block.
  cuda::ncclGroupStart.unchecked();
  for (ncclComm_t communicator : std::views::values(communicators))
    if (auto loan = borrowed.find(communicator); loan != borrowed.end())
      loan->second(failure.c_str());
    else
      cuda::ncclCommAbort.unchecked(communicator);
  cuda::ncclGroupEnd.unchecked();
}

void NcclCommunicators::watch() {
  std::unique_lock lock(mutex);
  if (statusOf([&] {
        cuda::cudaSetDevice(ordinal);
        // By default, this thread's queries would break another's capture.
        cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
        cuda::cudaThreadExchangeStreamCaptureMode(&mode);
        while (
            !stopped.wait_for(lock, pollingPeriod, [&] { return isStopping; }))
          poll();
      }) == 0)
    return;

  failure = lastError;
  for (std::vector<void *> &table : std::views::values(tables))
    for (void *&slot : table)
      std::atomic_ref<void *>(slot).store(nullptr);
  // A caller that is waiting for the stream now goes on with wrong data.
  if (!runs.empty() || hasUnseenRuns)
    std::fprintf(stderr,
                 "dtensor-mlir: %s aborts its collectives, so the results "
                 "of any unfinished runs are invalid: %s\n",
                 world.getPeers().nameOf(world.getRank()).c_str(),
                 failure.c_str());
  lock.unlock();
  // A call into NCCL that has read its slot either returns soon or is stuck.
  std::this_thread::sleep_for(pollingPeriod);
  abortAll();
}
