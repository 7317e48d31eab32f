//===- Passes.h - From tensors to planned buffers ---------------*- C++ -*-===//
//
// The steps from the per-rank program to code that are the same for all
// targets.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_COMPUTE_TRANSFORMS_PASSES_H
#define DTENSOR_DIALECT_COMPUTE_TRANSFORMS_PASSES_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Pass/Pass.h"

namespace mlir::dtensor {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"

/// Tells One-Shot Bufferize about the collective and compute ops.
void registerBufferizationModels(DialectRegistry &registry);

} // namespace mlir::dtensor

#endif // DTENSOR_DIALECT_COMPUTE_TRANSFORMS_PASSES_H
