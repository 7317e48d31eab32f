//===- Watch.h - Telling that a thread polls --------------------*- C++ -*-===//
//
// A thread polls if its atomic or volatile loads go round the same addresses
// and see nothing new. It need not run again until one of them changes.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TEST_CUDADOUBLE_PEERS_WATCH_H
#define DTENSOR_TEST_CUDADOUBLE_PEERS_WATCH_H

#include "Memory.h"
#include "llvm/ADT/DenseMap.h"

#include <cstdint>
#include <vector>

namespace cuda_double {

class Watch {
public:
  /// Notes a load that is about to happen, and returns whether the thread has
  /// now gone round once in vain.
  bool isRepeated(Range range);
  /// Whether the last load was of something that the thread had seen before.
  bool isGoingRound() const { return !polled.empty(); }
  /// Whether anything that the thread polls has a new value.
  bool hasChanged() const;
  void noteChange() {
    ++numChanges;
    polled.clear();
  }

  /// These two need the last `isRepeated` to have returned true.
  Range getFirst() const { return polled.front().range; }
  bool includes(Range range) const;

private:
  struct Load {
    Range range;
    uint64_t value;
  };
  struct Seen {
    uint64_t value;
    /// The value of `numChanges` when the address last joined `polled`.
    int64_t polledAt = -1;
  };

  llvm::DenseMap<uintptr_t, Seen> seen;
  /// How many loads have had a new address or value.
  int64_t numChanges = 0;
  /// The loads since the last of those.
  std::vector<Load> polled;
};

} // namespace cuda_double

#endif // DTENSOR_TEST_CUDADOUBLE_PEERS_WATCH_H
