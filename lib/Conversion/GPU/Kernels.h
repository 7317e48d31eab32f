//===- Kernels.h - The kinds of GPU kernel ----------------------*- C++ -*-===//
//
// Each of these emits its kernels and their launches. None uses an atomic, so
// results do not depend on the order in which threads run.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_KERNELS_H
#define DTENSOR_LIB_CONVERSION_GPU_KERNELS_H

#include "Codegen/RowNest.h"
#include "GPU/Launcher.h"
#include "dtensor/Dialect/Compute/IR/Compute.h"

namespace mlir::dtensor {

/// Launches a thread for each position of `loops`.
void launchPoints(Launcher &launcher, ArrayRef<Loop> loops, size_t numAccesses,
                  function_ref<void(CodeBuilder &, const Position &)> body);

/// Launches any nest, with the kind of kernel that suits it.
void launchNest(Launcher &launcher, LoopNest nest);

/// Launches an elementwise nest in tiles. Emits nothing and returns false if
/// its operands are contiguous along one loop, or if it is too small.
bool launchTranspose(Launcher &launcher, const LoopNest &nest);

/// Launches a reassociable nest with a thread group for each result. Memory is
/// contiguous along its last carried loop if `isAlongRows`, and otherwise along
/// its last parallel loop.
void launchReduction(Launcher &launcher, const LoopNest &nest,
                     bool isAlongRows);

void launchRows(Launcher &launcher, const RowNest &rows);

void launchTopK(Launcher &launcher, compute::TopKOp op);

/// Emits nothing and returns false if one thread for each row would be faster.
bool launchScan(Launcher &launcher, compute::ScanOp op);

void launchSortedScatter(Launcher &launcher, kernel::SortedScatterOp op);
void launchUniqueScatter(Launcher &launcher, compute::ScatterOp op);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_KERNELS_H
