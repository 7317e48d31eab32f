//===- SortingNetwork.h - Sorting words that threads hold -------*- C++ -*-===//
//
// A bitonic network on unsigned integers in registers. Each thread of a group
// holds the same number of consecutive words, and a *run* is the words of
// `runThreads` consecutive threads. With 2 words each and 4 threads to a run:
//
//   thread   0    1    2    3  |  4    5    6    7
//   words   0 1  2 3  4 5  6 7 | 0 1  2 3  4 5  6 7
//
// Every comparison moves the smaller word to the lower place, so padding with
// the largest word stays at the end. Words pass between threads by shuffles
// within a warp, and through shared memory beyond it.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_SORTINGNETWORK_H
#define DTENSOR_LIB_CONVERSION_GPU_SORTINGNETWORK_H

#include "GPU/DeviceBuilder.h"

namespace mlir::dtensor {

/// All counts are powers of two, and all threads of a block must make the same
/// calls. The groups may not be interleaved.
class SortingNetwork {
public:
  /// `thread` is the index within a group of `groupSize` threads.
  SortingNetwork(DeviceBuilder &builder, Value thread, int64_t groupSize,
                 int64_t runThreads)
      : builder(builder), thread(thread), groupSize(groupSize),
        runThreads(runThreads) {}

  /// Sorts each run, in which all but the first `usedThreads` hold padding.
  Values sort(Values words, Value usedThreads);
  /// Returns the smaller half of two sorted runs of the same threads, sorted.
  Values keepSmallest(const Values &words, const Values &others);
  /// Gives each run the smallest words of all the group's sorted runs, sorted.
  Values keepSmallestOfGroup(const Values &words);

private:
  /// Returns the words of the thread whose index differs in the bits of `mask`.
  Values fetch(const Values &words, Value mask);
  /// Keeps the smaller of each word and its partner in `theirs`, or the larger
  /// if this thread's index has the bit `distance`.
  Values choose(const Values &words, const Values &theirs, Value distance);
  /// Sorts bitonic sequences that each span 2^`level` threads.
  Values merge(Values words, Value level);
  /// Like `keepSmallest`, for `others` in the threads that `mask` leads to.
  Values prune(const Values &words, const Values &others, Value mask);

  DeviceBuilder &builder;
  Value thread;
  int64_t groupSize, runThreads;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_SORTINGNETWORK_H
