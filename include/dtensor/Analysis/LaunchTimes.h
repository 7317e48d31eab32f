//===- LaunchTimes.h - How long a GPU's launches take -----------*- C++ -*-===//
//
// Refines the cost model's times for the launches that a GPU program really
// makes. A launch takes a fixed time, plus the longer of the times for its
// arithmetic and for its memory traffic. The model gives the device's best
// speeds. The fixed times, and the shares of those speeds that each kind of
// launch reaches, are fitted to timings on one H100.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_ANALYSIS_LAUNCHTIMES_H
#define DTENSOR_ANALYSIS_LAUNCHTIMES_H

#include "dtensor/Sharding/CostModel.h"
#include "llvm/ADT/MapVector.h"

namespace mlir::dtensor {

/// A launch on the compute stream, as the remark "dtensor-launch" describes it.
struct CountedLaunch {
  /// "kernel", "copy", "matmul" or "attention".
  llvm::StringRef kind;
  llvm::StringRef name;
  /// The size of the elements that it computes on.
  int64_t elementBytes = 8;
  /// "Bytes", "Flops", and what else is known of its kind, such as "Threads".
  llvm::SmallMapVector<llvm::StringRef, int64_t, 8> counts;
};

/// `previous` is the launch just before it, or null.
double estimateSeconds(const CountedLaunch &launch,
                       const CountedLaunch *previous, const CostModel &model);

/// Simulates a rank's two streams. All ranks are taken to be in step, and work
/// on one stream does not slow the other down.
///
///   compute     |matmul|  matmul  |....|norm|
///   collective         |  all-reduce   |          the dots are exposed
class Timeline {
public:
  void compute(double seconds) { now += seconds; }
  /// Starts a collective after the work so far, and after the collectives
  /// before it. Returns the time at which it ends.
  double start(double seconds) {
    communication += seconds;
    return lastEnd = std::max(now, lastEnd) + seconds;
  }
  /// Holds the compute stream until `end`.
  void waitUntil(double end) {
    exposed += std::max(end - now, 0.0);
    now = std::max(now, end);
  }
  /// Communicates on the compute stream, as an exchange over peer memory does.
  void exchange(double seconds) {
    communication += seconds;
    waitUntil(now + seconds);
  }

  double getSeconds() const { return now; }
  double getCommunicationSeconds() const { return communication; }
  double getExposedSeconds() const { return exposed; }

private:
  double now = 0, lastEnd = 0, communication = 0, exposed = 0;
};

} // namespace mlir::dtensor

#endif // DTENSOR_ANALYSIS_LAUNCHTIMES_H
