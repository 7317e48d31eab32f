//===- Passes.h - Shaping a program into kernels ----------------*- C++ -*-===//
//
// Steps around bufferization that a target adds to the common ones, so that
// its work takes fewer launches, or can be done by a device at all.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_KERNEL_TRANSFORMS_PASSES_H
#define DTENSOR_DIALECT_KERNEL_TRANSFORMS_PASSES_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Pass/Pass.h"

namespace mlir::dtensor {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "dtensor/Dialect/Kernel/Transforms/Passes.h.inc"

} // namespace mlir::dtensor

#endif // DTENSOR_DIALECT_KERNEL_TRANSFORMS_PASSES_H
