//===- Replay.h - Repeated runs as CUDA graphs ------------------*- C++ -*-===//
//
// Launching a CUDA graph costs the host far less than making its calls one by
// one. But some calls change in every run, because they hold the address of the
// tokens or the logits, or the length of a cache. So each run's commands are
// compared with the last run's. Those that have lately stayed the same are
// recorded as graphs, and so are kernel launches whose arguments change, which
// CommandGraph.h can update. The others are direct: they are issued between
// the graphs. For a decoding step, with the graph in brackets:
//
//   [ embed(tokens), layer 0, ..., layer 31, norm ]  cublasLtMatmul(logits)
//
// NCCL requires all ranks to record a collective together, and to replay the
// same recording of it. So each rank proposes, and all decide alike.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_REPLAY_H
#define DTENSOR_LIB_RUNTIME_CUDA_REPLAY_H

#include "CUDA/CommandGraph.h"
#include "Core/World.h"

#include <array>

namespace dtensor::runtime {

/// Consecutive commands of a run, which are either all in one graph or all
/// direct.
struct Segment {
  size_t begin, end;
  /// Whether they are issued one by one, and not as `graph`.
  bool isDirect;
  std::unique_ptr<CommandGraph> graph = nullptr;
};

/// No thread records a graph between these two calls, and the first waits for a
/// recording in progress. They are needed around cudaDeviceSynchronize, which
/// CUDA refuses in every thread while any stream is being captured.
void pauseRecording();
void resumeRecording();

/// The recordings of one instance, and the policy for when to make one.
class ReplayCache {
public:
  /// What one rank could do about a run. The ranks combine theirs in the
  /// handshake, and so all act alike.
  struct Proposal {
    void combine(const Proposal &other) {
      if (recording != other.recording)
        recording = 0;
      isWorthRecording &= other.isWorthRecording;
      isOutdated |= other.isOutdated;
    }

    /// The number of a recording that fits the run, or 0.
    int64_t recording = 0;
    uint32_t isWorthRecording = false;
    /// Whether a new recording would leave far fewer direct calls.
    uint32_t isOutdated = false;
  };

  /// Compares the commands in `run` with those of earlier runs. Takes the
  /// commands, and leaves a spare list in `run`.
  Proposal propose(CommandList &run);
  const CommandList &getCommands() const { return current->commands; }

  /// Returns the segments of the run that was last proposed, after recording
  /// them if that is due. Returns none if all of the run is direct. All ranks
  /// call this together, and `agreed` combines all their proposals.
  std::span<const Segment> choose(const Proposal &agreed, World &world,
                                  const StreamPair &recordingStreams);

  /// Forgets all recordings, and returns their graphs.
  std::vector<std::unique_ptr<CommandGraph>> takeGraphs();

  int64_t getNumReplays() const { return numReplays; }

private:
  /// Runs that differ in few commands. A caller that alternates between two
  /// batch sizes, or two sets of buffers, has two series.
  struct Series {
    /// Adds `run` to this series, and notes which commands have changed. Drops
    /// the recording if it cannot follow those changes. Returns false, and does
    /// nothing, if `run` differs too much from the series' last run.
    bool admit(const CommandList &run);
    std::vector<Stability> findStability() const;

    /// For one command, the number of the last run that changed it at all, and
    /// of the last that changed it by more than a kernel node's update can.
    struct Changes {
      int64_t any, structural;
      /// Whether any of the changes was from or to an empty launch.
      bool wasEmpty = false;
    };

    /// The commands of the latest run.
    CommandList commands;
    std::vector<Changes> changedIn;
    int64_t numRuns = 0, lastUse = 0, recording = 0;
    std::vector<Segment> segments;
  };

  void record(World &world, const StreamPair &streams);

  std::array<Series, 8> series;
  Series *current = nullptr;
  int64_t numProposals = 0;
  /// These counts are the same on all ranks, even if some ranks did not propose
  /// every run, so decisions may depend on them.
  int64_t numRuns = 0, numRecorded = 0, numReplays = 0;
  bool hasFailed = false;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_REPLAY_H
