//===- Queue.h - Where a running GPU program's calls go ---------*- C++ -*-===//
//
// A GPU program's imports turn each call into a command, and push it onto the
// queue of the current run. The queue's mode decides whether the call is made
// at once, is kept for Replay.h, or is only measured.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_QUEUE_H
#define DTENSOR_LIB_RUNTIME_CUDA_QUEUE_H

#include "CUDA/CommandIssuer.h"
#include "CUDA/Libraries/Libraries.h"

namespace dtensor::runtime {

/// While a queue lives, it receives the calls of the program that this thread
/// is running.
class Queue {
public:
  enum class Mode {
    /// Makes each call at once.
    Issue,
    /// Only stores the calls in the list, to be issued or replayed later.
    Defer,
    /// Makes no call, and only finds out how much scratch memory they need.
    Measure,
  };

  /// `scratchBytes` is the real size of the frame's `blasWorkspace`. If the run
  /// calls `getArrivals`, there must be another `arrivalBytes` after that.
  /// `programWaits` is DeviceProgram::kernelsWait.
  Queue(Mode mode, const DTensorFrame &frame, size_t scratchBytes,
        Libraries &libraries, CommandList &list, bool programWaits = false);
  Queue(const Queue &) = delete;
  Queue &operator=(const Queue &) = delete;
  ~Queue();

  static Queue &getCurrent();

  Mode getMode() const { return mode; }
  const DTensorFrame &getFrame() const { return frame; }
  Libraries &getLibraries() const { return libraries; }

  /// Adds a command; see CommandList::add. It is on the collective stream if
  /// `stream` is the frame's, and otherwise on the compute stream.
  template <typename Call>
  void push(const Call &call, Words tail = {}, const void *stream = nullptr) {
    if (mode == Mode::Measure)
      return;
    list.add(call, tail, stream && stream == frame.collectiveStream,
             frame.currentSite);
    if (mode == Mode::Issue)
      issuer.issue(list, list.size() - 1);
  }

  /// See CommandIssuer::stopOverlap. It has no effect on a deferred run.
  void stopOverlap() { issuer.stopOverlap(); }

  /// These two do nothing if there are no blocks. Such a launch still becomes a
  /// command, so that runs of different sizes have the same commands at the
  /// same indices.
  void launchProgramKernel(int64_t index, int64_t blocks, int64_t threads,
                           Words arguments) {
    push(KernelLaunch{frame.kernels[index], blocks, threads, programWaits},
         arguments);
  }
  template <typename Parameter>
  void launch(Kernel kernel, int64_t blocks, const Parameter &parameter,
              int64_t threads = kernels::blockThreads) {
    push(KernelLaunch{libraries.getKernel(kernel), std::min(blocks, maxBlocks),
                      threads, libraries.canOverlap()},
         asWords(parameter));
  }

  /// See dtensorGetArrivals.
  uint32_t *getArrivals();
  static constexpr size_t arrivalBytes = DTENSOR_ARRIVALS * sizeof(uint32_t);

  /// Returns the most memory that any DeviceScratch has asked for.
  size_t getScratchNeed() const { return scratchNeed; }

private:
  friend class DeviceScratch;

  Mode mode;
  bool programWaits, hasClearedArrivals = false;
  const DTensorFrame &frame;
  size_t scratchBytes, scratchNeed = 0;
  Libraries &libraries;
  CommandList &list;
  CommandIssuer issuer;
  /// The queue that was current before this one, since a fallback handler may
  /// run another program.
  Queue *outer;
};

/// Divides the run's scratch memory among the temporaries of one library call.
/// The next call reuses the same memory.
class DeviceScratch {
public:
  explicit DeviceScratch(Queue &queue) : queue(queue) {}

  /// Returns the address of `count` elements. Use it only if `fits` then
  /// returns true.
  template <typename T = std::byte>
  T *take(size_t count) {
    constexpr size_t alignment = DTENSOR_WORKSPACE_ALIGNMENT;
    uintptr_t at =
        reinterpret_cast<uintptr_t>(queue.frame.blasWorkspace) + used;
    used += (count * sizeof(T) + alignment - 1) / alignment * alignment;
    return reinterpret_cast<T *>(at); // NOLINT(performance-no-int-to-ptr)
  }

  /// Whether the run has room for all that was taken.
  bool fits() {
    queue.scratchNeed = std::max(queue.scratchNeed, used);
    return queue.mode == Queue::Mode::Measure || used <= queue.scratchBytes;
  }

private:
  Queue &queue;
  size_t used = 0;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_QUEUE_H
