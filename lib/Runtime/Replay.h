//===- Replay.h - Repeated runs as CUDA graphs ------------------*- C++ -*-===//
//
// A graph has its addresses built in, and the caller's change from run to run.
// But a caching allocator soon repeats itself, so an instance records a run
// whose addresses it has seen recently, and replays it when they come again.
// Nothing is copied, and a run with new addresses is launched as usual.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_REPLAY_H
#define DTENSOR_LIB_RUNTIME_REPLAY_H

#include "Device.h"

#include <array>
#include <functional>
#include <variant>

namespace dtensor::runtime {

/// Graphs, cut wherever the program calls a handler. What a handler launches
/// uses memory that we do not control, so it is called again in each replay.
class Recording {
public:
  /// Begins capturing on the device's recording streams.
  Recording(const Device &device, const DeviceProgram &program);
  Recording(const Recording &) = delete;
  Recording &operator=(const Recording &) = delete;
  ~Recording();

  void addCall(std::function<void()> call);
  void finish() { endGraph(); }

  size_t getNumSteps() const { return steps.size(); }
  bool isCall(size_t step) const { return steps[step].index() == 1; }
  void replay(size_t step, cudaStream_t stream) const;

private:
  void beginGraph();
  void endGraph();

  const Device &device;
  const DeviceProgram &program;
  bool isCapturing = false;
  std::vector<std::variant<cuda::GraphExec, std::function<void()>>> steps;
};

/// NCCL requires all ranks to capture together, and to launch graphs of the
/// same capture. So each rank says which recordings and recent runs match on
/// its side, and all decide from the intersection. Their caches stay in step.
class ReplayCache {
public:
  /// Every value that a run's launches depend on.
  using Key = std::vector<int64_t>;

  /// Each has a bit for each slot.
  struct Matches {
    void intersect(const Matches &other) {
      recordings &= other.recordings;
      recentRuns &= other.recentRuns;
    }
    uint64_t recordings = 0, recentRuns = 0;
  };
  Matches match(const Key &key) const;

  /// What to replay, if anything. `record` gives null if it fails.
  const Recording *
  choose(const Key &key, Matches agreed,
         const std::function<std::unique_ptr<Recording>()> &record);

  int64_t getNumReplays() const { return numReplays; }

private:
  struct Entry {
    Key key;
    std::unique_ptr<Recording> recording;
    int64_t lastUse = -1;
  };

  bool canAffordRecording() const;

  std::array<Entry, 16> entries;
  std::array<size_t, 64> recentHashes = {};
  int64_t numRuns = 0, numRecorded = 0, numReplays = 0;
  bool hasFailed = false;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_REPLAY_H
