//===- Kernels.h - The kinds of GPU kernel ----------------------*- C++ -*-===//
//
// Each of these emits its kernels and their launches. None uses an atomic, so
// results do not depend on the order in which threads run.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_KERNELS_H
#define DTENSOR_LIB_CONVERSION_GPU_KERNELS_H

#include "GPU/Launcher.h"
#include "Program/RowNest.h"
#include "dtensor/Dialect/Compute/IR/Compute.h"

namespace mlir::dtensor {

/// Gives each position of `loops` a thread.
void launchPoints(Launcher &launcher, ArrayRef<Loop> loops, size_t numAccesses,
                  function_ref<void(CodeBuilder &, const Position &)> body);

/// Any nest.
void launchNest(Launcher &launcher, LoopNest nest);

/// A reassociable nest, whose neighbouring elements lie along its last carried
/// loop if `isAlongRows`, and else along its last parallel one.
void launchReduction(Launcher &launcher, const LoopNest &nest,
                     bool isAlongRows);

void launchRows(Launcher &launcher, const RowNest &rows);

void launchTopK(Launcher &launcher, compute::TopKOp op);

/// Does nothing and gives false where a thread for each row is better.
bool launchScan(Launcher &launcher, compute::ScanOp op);

void launchSortedScatter(Launcher &launcher, kernel::SortedScatterOp op);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_KERNELS_H
