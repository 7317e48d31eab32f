//===- NcclCommunicators.h - A world's NCCL communicators -------*- C++ -*-===//
//
// NCCL's kernels wait for ever for a rank that never comes, and so does a
// caller that waits for them. A thread therefore polls for asynchronous errors,
// lost ranks and timeouts, and then aborts every communicator.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_NCCLCOMMUNICATORS_H
#define DTENSOR_LIB_RUNTIME_NCCLCOMMUNICATORS_H

#include "Cuda.h"
#include "Manifest.h"
#include "World.h"

#include <condition_variable>
#include <deque>
#include <thread>

namespace dtensor::runtime {

class NcclCommunicators {
public:
  NcclCommunicators(World &world, int ordinal);
  ~NcclCommunicators();

  /// An ncclComm_t for each of the manifest's groups; they turn null when they
  /// are aborted. All ranks call this together.
  void *const *getTable(const Manifest &manifest);

  bool has(const std::vector<int> &members) const {
    return communicators.contains(members);
  }
  /// Takes the caller's communicator for `members`, and never destroys it.
  /// `abort` is called, with the reason, in place of aborting it.
  void borrow(const std::vector<int> &members, ncclComm_t communicator,
              std::function<void(const char *)> abort);

  /// A run with collectives goes between these two. Runs keep their order, even
  /// on different streams, and each must end within the world's timeout.
  void beginRun(cudaStream_t stream);
  void endRun(cudaStream_t stream);

  /// From now on, the caller's graphs may launch runs that we never see.
  void expectUnseenRuns();

  /// Fails, and fails the world, if the communicators have been aborted.
  void checkNotAborted();

private:
  using Clock = std::chrono::steady_clock;
  struct Run {
    cuda::Event end;
    Clock::time_point enqueued;
  };

  ncclComm_t getCommunicator(const std::vector<int> &members);
  ncclComm_t start(ncclUniqueId id, int size, int position);
  void watch();
  /// Fails with the reason to abort, if there is one.
  void poll();
  void abortAll();

  World &world;
  int ordinal;
  cudaStream_t lastStream = nullptr;
  cudaEvent_t lastEnd = nullptr;

  /// Guards what follows, which the thread shares.
  std::mutex mutex;
  /// By their members' ranks in the world.
  std::map<std::vector<int>, ncclComm_t> communicators;
  std::map<ncclComm_t, std::function<void(const char *)>> borrowed;
  std::map<std::vector<ncclComm_t>, std::vector<void *>> tables;
  std::deque<Run> runs;
  std::vector<cuda::Event> spareEvents;
  Clock::time_point lastProgress;
  bool hasUnseenRuns = false;
  Clock::time_point lastWithAllRanks = Clock::now();
  std::string failure;
  bool isStopping = false;
  std::condition_variable stopped;
  std::thread thread;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_NCCLCOMMUNICATORS_H
