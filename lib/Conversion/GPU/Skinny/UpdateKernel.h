//===- UpdateKernel.h - The kernel of a scatter dispatch --------*- C++ -*-===//
//
// A thread takes one update. It computes the value from the dispatch's inputs,
// and stores it unless a later update of its row has the same target.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_SKINNY_UPDATEKERNEL_H
#define DTENSOR_LIB_CONVERSION_GPU_SKINNY_UPDATEKERNEL_H

#include "GPU/Launcher.h"
#include "dtensor/Dialect/Kernel/IR/Kernel.h"

namespace mlir::dtensor {

/// The tensors of the body must be bound. Fails with a message if the body is
/// not one that --dtensor-form-scatters could have made.
LogicalResult launchShortScatter(Launcher &launcher, kernel::DispatchOp op);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_SKINNY_UPDATEKERNEL_H
