//===- RunningCounts.h - The running sum of a histogram ---------*- C++ -*-===//
//
// The running sum of the counts of `key == bin` is the count of
// `0 <= key <= bin`. That needs no scan, and so saves a launch.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_INDEXING_RUNNINGCOUNTS_H
#define DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_INDEXING_RUNNINGCOUNTS_H

#include "IndexAnalysis.h"
#include "dtensor/Dialect/Compute/IR/Compute.h"

namespace mlir::dtensor {

/// If `scan` sums a histogram of at most `maxKeys` keys, builds the same values
/// by counting, and returns them. Otherwise returns null.
Value buildRunningCounts(compute::ScanOp scan, int64_t maxKeys, Shapes &shapes,
                         IndexAnalysis &analysis);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_INDEXING_RUNNINGCOUNTS_H
