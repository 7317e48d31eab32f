//===- NcclCommunicators.cpp - A world's NCCL communicators ---------------===//

#include "CUDA/Nccl/NcclCommunicators.h"

#include "Support/Process.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <ranges>
#include <utility>

using namespace dtensor::runtime;
using namespace std::chrono_literals;

static constexpr auto pollingPeriod = 100ms;
/// How long a rank may be gone before that counts as a failure. It may only
/// have finished the last run a little earlier than this one.
static constexpr auto gracePeriod = 5s;
/// How long the other ranks' watchdogs get to learn of a failure.
static constexpr auto noticePeriod = 5 * pollingPeriod;

/// Runs `body` on a detached thread, and returns a future. It is for calls into
/// NCCL that may never return, so that the caller can give up waiting.
template <typename Body>
static auto runDetached(Body body) {
  std::packaged_task<decltype(body())()> task(std::move(body));
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

/// Prepares a helper thread to call CUDA. In the default capture mode, its
/// calls would invalidate a capture that another thread has in progress.
static void prepareThread(int ordinal) {
  cuda::cudaSetDevice(ordinal);
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cuda::cudaThreadExchangeStreamCaptureMode(&mode);
}

NcclCommunicators::NcclCommunicators(World &world, int ordinal,
                                     PeerWaits &peerWaits)
    : world(world), ordinal(ordinal), peerWaits(peerWaits),
      watchdog([this] { watch(); }) {}

NcclCommunicators::~NcclCommunicators() {
  {
    std::lock_guard lock(mutex);
    isStopping = true;
  }
  stopped.notify_one();
  watchdog.join();
  // Ending a communicator blocks while a graph holds one of its calls. The
  // caller's graphs often outlive the world, so wait only briefly if it has
  // any.
  auto limit = hasCapturedRuns ? gracePeriod : 60s;
  statusOf(
      [&] { (ended.valid() ? std::move(ended) : endAll()).wait_for(limit); });
}

/// Creates a communicator, on a thread that can be abandoned. ncclCommInitRank
/// waits for ever if another rank fails inside it, and until it returns there
/// is no communicator to abort.
ncclComm_t NcclCommunicators::start(ncclUniqueId id, int size, int position) {
  std::future<ncclComm_t> started = runDetached([=, device = ordinal] {
    ncclComm_t communicator = nullptr;
    cuda::cudaSetDevice(device);
    ncclResult_t status =
        cuda::ncclCommInitRank.unchecked(&communicator, size, id, position);
    // With NCCL_COMM_BLOCKING=0, both statuses mean only that the
    // initialization has begun.
    if (status == ncclSuccess || status == ncclInProgress)
      status = NcclGate().awaitCompletion(communicator);
    if (status != ncclSuccess)
      fail("ncclCommInitRank failed: ", cuda::describe("nccl", status));
    return communicator;
  });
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

ncclComm_t
NcclCommunicators::getCommunicator(const std::vector<int> &groupRanks) {
  if (auto known = communicators.find(groupRanks); known != communicators.end())
    return known->second;

  ncclUniqueId id = {};
  world.together([&] {
    if (world.getRank() == groupRanks.front())
      cuda::ncclGetUniqueId(&id);
  });
  id = world.gather(id)[groupRanks.front()];
  auto position =
      std::ranges::find(groupRanks, world.getRank()) - groupRanks.begin();
  ncclComm_t communicator = nullptr;
  try {
    communicator = start(id, static_cast<int>(groupRanks.size()),
                         static_cast<int>(position));
  } catch (const std::exception &error) {
    world.getPeers().abort(error.what());
  }
  std::lock_guard lock(mutex);
  if (!failure.empty()) {
    runDetached([=] { cuda::ncclCommAbort(communicator); });
    fail(failure);
  }
  return communicators[groupRanks] = communicator;
}

void NcclCommunicators::adopt(const std::vector<int> &groupRanks,
                              ncclComm_t communicator,
                              World::FailureHandler abort) {
  std::lock_guard lock(mutex);
  if (!failure.empty())
    fail(failure);
  communicators[groupRanks] = communicator;
  adopted[communicator] = std::move(abort);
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
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cuda::cudaStreamIsCapturing(stream, &status);
  bool isCaptured = status != cudaStreamCaptureStatusNone;
  {
    std::lock_guard lock(mutex);
    if (!failure.empty())
      fail(failure);
    hasCapturedRuns |= isCaptured;
    runs.push_back({Clock::now(), isCaptured, guarded::exchangeGate(&gate)});
  }
  if (isCaptured)
    return;
  // Both calls may block, which is why the run was registered with the watchdog
  // first.
  try {
    if (lastEnd && stream != lastStream)
      cuda::cudaStreamWaitEvent(stream, lastEnd, cudaEventWaitDefault);
    if (hasCapturedRuns && !mayMixWithGraphs())
      cuda::cudaEventSynchronize(capturedEnd.get());
  } catch (...) {
    statusOf([&] { endRun(stream); });
    throw;
  }
}

/// Returns the innermost run that has begun and not ended. The caller holds the
/// lock.
std::list<NcclCommunicators::Run>::iterator NcclCommunicators::findOpenRun() {
  auto open = std::ranges::find_if(runs.rbegin(), runs.rend(),
                                   [](const Run &run) { return !run.end; });
  return std::prev(open.base());
}

cuda::Event NcclCommunicators::takeEvent() {
  std::lock_guard lock(mutex);
  if (spareEvents.empty())
    return cuda::makeEvent();
  cuda::Event event = std::move(spareEvents.back());
  spareEvents.pop_back();
  return event;
}

void NcclCommunicators::endRun(cudaStream_t stream) {
  guarded::endOpenGroups();
  std::unique_lock lock(mutex);
  auto run = findOpenRun();
  guarded::exchangeGate(run->outerGate);
  // Recording an event blocks while the stream's queue is full, and the
  // watchdog needs the lock meanwhile.
  lock.unlock();
  cuda::Event end;
  int failed = statusOf([&] {
    if (run->isCaptured)
      return cuda::cudaEventRecordWithFlags(capturedEnd.get(), stream,
                                            cudaEventRecordExternal);
    end = takeEvent();
    cuda::cudaEventRecord(end.get(), stream);
    lastStream = stream;
    lastEnd = end.get();
  });
  lock.lock();
  if (failed || run->isCaptured)
    runs.erase(run);
  else
    run->end = std::move(end);
  if (failed)
    fail(lastError);
}

void NcclCommunicators::publishResults() {
  std::lock_guard lock(mutex);
  if (!failure.empty())
    fail(failure);
  findOpenRun()->isPublished = true;
}

void NcclCommunicators::checkNotAborted() {
  std::lock_guard lock(mutex);
  if (!failure.empty())
    world.getPeers().abort(failure);
}

void NcclCommunicators::retireFinishedRuns() {
  for (auto run = runs.begin(); run != runs.end();) {
    if (!run->end) {
      ++run;
      continue;
    }
    cudaError_t status = cuda::cudaEventQuery.unchecked(run->end.get());
    if (status == cudaErrorNotReady)
      return;
    // When CUDA shuts down, the process is ending by itself.
    if (status != cudaSuccess && status != cudaErrorCudartUnloading) {
      // Every later call into CUDA fails too, so no result can be read.
      for (Run &each : runs)
        each.isPublished = false;
      fail("the GPU failed: ", cuda::describe("cuda", status));
    }
    spareEvents.push_back(std::move(run->end));
    run = runs.erase(run);
    lastProgress = Clock::now();
  }
}

std::string NcclCommunicators::findAbsentRank() const {
  for (const std::vector<int> &groupRanks : std::views::keys(communicators))
    for (int peer : groupRanks)
      if (std::string absence = world.getPeers().describeAbsence(peer);
          !absence.empty())
        return absence;
  return {};
}

void NcclCommunicators::poll() {
  peerWaits.poll();
  gate.whenQuiet([&] {
    for (ncclComm_t communicator : std::views::values(communicators)) {
      ncclResult_t status = ncclSuccess;
      cuda::ncclCommGetAsyncError(communicator, &status);
      if (status != ncclSuccess && status != ncclInProgress)
        fail("a collective failed: ", cuda::describe("nccl", status));
    }
  });
  retireFinishedRuns();
  const Peers &peers = world.getPeers();
  if (std::string reason = peers.findFailure(); !reason.empty())
    fail(reason);
  std::string absence =
      runs.empty() && !hasCapturedRuns ? "" : findAbsentRank();
  if (absence.empty())
    lastWithAllRanks = Clock::now();
  else if (Clock::now() - std::max(lastWithAllRanks, lastProgress) >
           gracePeriod)
    fail(absence);
  if (!runs.empty() &&
      Clock::now() - std::max(lastProgress, runs.front().begin) >
          peers.getTimeout())
    fail(peers.nameOf(world.getRank()), " timed out after ",
         peers.getTimeout().count(), " s waiting for a run's collectives");
}

bool NcclCommunicators::isCallersGraphRunning() const {
  return cuda::cudaEventQuery.unchecked(capturedEnd.get()) == cudaErrorNotReady;
}

void NcclCommunicators::endProcess(const char *because) const {
  std::fprintf(stderr, "dtensor-mlir: %s ends its process, because %s: %s\n",
               world.getPeers().nameOf(world.getRank()).c_str(), because,
               failure.c_str());
  std::abort();
}

void NcclCommunicators::protectResults(std::unique_lock<std::mutex> &lock) {
  World::FailureHandler handler = world.getFailureHandler();
  if (handler || std::ranges::any_of(std::views::values(adopted),
                                     [](auto &abort) { return !!abort; })) {
    lock.unlock();
    if (handler)
      handler(failure.c_str());
    lock.lock();
    return;
  }
  const char *because =
      "it would go on with the results of unfinished collectives";
  // If the caller has captured runs, an abort would also make each later launch
  // of its graphs give unreduced results.
  if (std::ranges::any_of(runs, [&](const Run &run) {
        return run.isPublished || hasCapturedRuns;
      }))
    endProcess(because);
  // So with captured runs, put off the abort until the world ends. A later
  // launch of such a graph then blocks, which this loop notices.
  while (hasCapturedRuns &&
         !stopped.wait_for(lock, pollingPeriod, [&] { return isStopping; }))
    if (isCallersGraphRunning())
      endProcess(because);
}

void NcclCommunicators::evictCaller() {
  if (gate.awaitEmpty(pollingPeriod))
    return;
  // The thread inside NCCL is waiting for another rank to connect, or for room
  // in a stream's queue. Revoking the communicators ends both waits, as an
  // abort would, but frees nothing that the thread is using.
  std::future<void> revoked = runDetached([&] {
    prepareThread(ordinal);
    // Revoke them as one NCCL group. Each call waits for its communicator's
    // kernels, which may be queued behind those of another communicator.
    cuda::ncclGroupStart();
    for (ncclComm_t communicator : std::views::values(communicators))
      cuda::ncclCommRevoke.unchecked(communicator, NCCL_REVOKE_DEFAULT);
    cuda::ncclGroupEnd.unchecked();
  });
  if (revoked.wait_for(gracePeriod) != std::future_status::ready ||
      !gate.awaitEmpty(gracePeriod))
    endProcess("a thread is stuck inside NCCL");
}

std::future<void> NcclCommunicators::endAll() {
  return runDetached([all = communicators, external = adopted, reason = failure,
                      device = ordinal] {
    prepareThread(device);
    // End them as one NCCL group. Each abort waits for its communicator's
    // kernels, which may be queued behind those of another communicator.
    cuda::ncclGroupStart();
    for (const auto &abort : std::views::values(external))
      if (abort && !reason.empty())
        abort(reason.c_str());
    for (ncclComm_t communicator : std::views::values(all))
      if (!external.contains(communicator))
        (reason.empty() ? cuda::ncclCommDestroy : cuda::ncclCommAbort)
            .unchecked(communicator);
    cuda::ncclGroupEnd();
  });
}

void NcclCommunicators::watch() {
  std::unique_lock lock(mutex);
  if (statusOf([&] {
        prepareThread(ordinal);
        while (
            !stopped.wait_for(lock, pollingPeriod, [&] { return isStopping; }))
          poll();
      }) == 0)
    return;

  failure = peerWaits.explain(lastError);
  gate.close();
  statusOf([&] { world.getPeers().abort(failure); });
  statusOf([&] { retireFinishedRuns(); });
  protectResults(lock);
  bool hasKernels = !runs.empty() || hasCapturedRuns;
  lock.unlock();
  // An aborted kernel may go on to send what it has not reduced, so the other
  // ranks must have protected their results first.
  if (hasKernels)
    std::this_thread::sleep_for(noticePeriod);
  // NCCL's kernels may be queued behind one that waits for a peer.
  peerWaits.stop();
  evictCaller();
  ended = endAll();
}
