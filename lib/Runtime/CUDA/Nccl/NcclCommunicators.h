//===- NcclCommunicators.h - A world's NCCL communicators -------*- C++ -*-===//
//
// Creates a world's NCCL communicators, and watches the runs that use them.
// NCCL's kernels wait for ever for a rank that never comes, and so does a
// caller that waits for them. A watchdog thread therefore polls for
// asynchronous errors, lost ranks and timeouts. It does the same for kernels
// that wait for peer memory; see PeerWaits.h.
//
// Aborting the communicators releases the streams, and whatever follows a
// collective then runs on unreduced data: an optimizer step, say, and the copy
// for a checkpoint. So if the caller may be using the results of an unfinished
// run, the watchdog ends the process instead, as PyTorch's does.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_NCCL_NCCLCOMMUNICATORS_H
#define DTENSOR_LIB_RUNTIME_CUDA_NCCL_NCCLCOMMUNICATORS_H

#include "CUDA/Cuda.h"
#include "CUDA/Nccl/GuardedNccl.h"
#include "CUDA/Peers/PeerWaits.h"
#include "Core/Manifest.h"
#include "Core/World.h"

#include <condition_variable>
#include <future>
#include <list>
#include <thread>

namespace dtensor::runtime {

class NcclCommunicators {
public:
  NcclCommunicators(World &world, int ordinal, PeerWaits &peerWaits);
  /// NCCL cannot destroy a communicator while a CUDA graph holds one of its
  /// calls, so destroy such graphs first. If one lives on, as the caller's may,
  /// this stops waiting, and the communicator is destroyed after the graph.
  ~NcclCommunicators();

  /// Returns an ncclComm_t for each of the manifest's "groups", and creates
  /// those that do not exist yet. Use them only through GuardedNccl.h. All
  /// ranks call this together.
  void *const *getTable(const Manifest &manifest);

  bool has(const std::vector<int> &groupRanks) const {
    return communicators.contains(groupRanks);
  }
  bool isExternal(ncclComm_t communicator) const {
    return adopted.contains(communicator);
  }
  /// Adopts the caller's communicator for `groupRanks`, which is never
  /// destroyed or aborted here. After a failure, `abort` is called instead,
  /// unless it is null.
  void adopt(const std::vector<int> &groupRanks, ncclComm_t communicator,
             World::FailureHandler abort);

  /// These two bracket a run, on one thread. Every call of GuardedNccl.h, and
  /// every launch of a graph that holds one, must come between them. `stream`
  /// is the caller's, and may be capturing. Call `endRun` unless `beginRun`
  /// failed.
  ///
  /// Runs execute in the order in which they began, even on different streams,
  /// and each must finish within the world's timeout. A run that a handler
  /// makes may nest inside another.
  void beginRun(cudaStream_t stream);
  void endRun(cudaStream_t stream);
  /// Notes that the caller may use the current run's results without waiting
  /// for it. From then on, a failure before the run has finished ends the
  /// process. Fails if the communicators have been aborted already.
  void publishResults();

  /// Aborts the world and fails, if the watchdog has found a failure.
  void checkNotAborted();

private:
  using Clock = std::chrono::steady_clock;
  struct Run {
    Clock::time_point begin;
    bool isCaptured;
    /// The thread's gate before this run, which `endRun` restores.
    NcclGate *outerGate;
    /// Recorded on the stream after the run. Null until `endRun`.
    cuda::Event end = nullptr;
    bool isPublished = false;
  };

  ncclComm_t getCommunicator(const std::vector<int> &groupRanks);
  ncclComm_t start(ncclUniqueId id, int size, int position);
  std::list<Run>::iterator findOpenRun();
  cuda::Event takeEvent();

  /// The body of the watchdog thread.
  void watch();
  /// One check by the watchdog. Fails if there is a reason to abort.
  void poll();
  void retireFinishedRuns();
  /// Returns why a rank that shares a communicator with this one is gone, or an
  /// empty string. Other ranks do not count, since the other groups of a mesh
  /// may finish and leave long before ours.
  std::string findAbsentRank() const;
  bool isCallersGraphRunning() const;
  /// After a failure, keeps the caller from using unreduced results. It ends
  /// the process if the caller may be using them and has no failure handler.
  /// Otherwise it returns once the communicators may be aborted.
  void protectResults(std::unique_lock<std::mutex> &lock);
  /// Makes the thread that enqueues a run return from NCCL, by revoking the
  /// communicators if need be. Ends the process if that thread stays stuck.
  void evictCaller();
  /// Aborts the communicators after a failure, and otherwise destroys them.
  std::future<void> endAll();
  [[noreturn]] void endProcess(const char *because) const;

  World &world;
  int ordinal;
  PeerWaits &peerWaits;
  cudaStream_t lastStream = nullptr;
  cudaEvent_t lastEnd = nullptr;
  /// Recorded at the end of each run that the caller has captured in a graph.
  cuda::Event capturedEnd = cuda::makeEvent();
  NcclGate gate;
  std::future<void> ended;

  /// Guards the fields below, which the watchdog shares. Once `failure` is set,
  /// neither it nor the communicators change.
  std::mutex mutex;
  /// Keyed by the ranks of their group in the world.
  std::map<std::vector<int>, ncclComm_t> communicators;
  /// The external communicators, each with the callback that may abort it.
  std::map<ncclComm_t, World::FailureHandler> adopted;
  std::map<std::vector<ncclComm_t>, std::vector<void *>> tables;
  /// The runs that are not known to have finished, in the order in which they
  /// began.
  std::list<Run> runs;
  std::vector<cuda::Event> spareEvents;
  Clock::time_point lastProgress;
  /// Whether the caller has captured a run into a CUDA graph, which it may
  /// launch at any time without our knowing.
  bool hasCapturedRuns = false;
  Clock::time_point lastWithAllRanks = Clock::now();
  std::string failure;
  bool isStopping = false;
  std::condition_variable stopped;
  std::thread watchdog;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_NCCL_NCCLCOMMUNICATORS_H
