//===- SkinnyKernel.h - The kernel of a skinny dispatch ---------*- C++ -*-===//
//
// Each block takes one tile of one of the plan's parts, and runs in four steps:
//
// 1. It starts to load its weights. If they are constant, that happens while
//    earlier kernels still run.
// 2. It computes the prologue's reductions, as all other blocks do.
// 3. It multiplies, and computes each activation where it is needed.
// 4. It runs the epilogue, with a thread for each token and column.
//
// A dispatch with grouped matmuls goes to GroupedKernel.h instead.
//
// Every op of the graph rounds as it would in a kernel of its own.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_SKINNY_SKINNYKERNEL_H
#define DTENSOR_LIB_CONVERSION_GPU_SKINNY_SKINNYKERNEL_H

#include "GPU/Peers/Exchanges.h"
#include "dtensor/Dialect/Kernel/IR/Kernel.h"

namespace mlir::dtensor {

/// The tensors of the body must be bound. Fails with a message if the body is
/// not one that --dtensor-form-skinny-matmuls could have made.
LogicalResult launchSkinnyMatmul(Launcher &launcher, Exchanges &exchanges,
                                 kernel::DispatchOp op);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_SKINNY_SKINNYKERNEL_H
