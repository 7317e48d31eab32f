//===- LibraryMatmuls.h - Dispatches for library calls ----------*- C++ -*-===//

#ifndef DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_DISPATCH_LIBRARYMATMULS_H
#define DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_DISPATCH_LIBRARYMATMULS_H

#include "LoopGroup.h"

namespace mlir::dtensor {

/// Makes one dispatch of `matmul` and as much of its only user as a library can
/// apply to its result. Returns false if that is nothing. `group` is empty.
bool wrapWithEpilogue(linalg::GenericOp matmul, LoopGroup group,
                      Shapes &shapes);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_DISPATCH_LIBRARYMATMULS_H
