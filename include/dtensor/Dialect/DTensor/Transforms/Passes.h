//===- Passes.h - From a global graph to a per-rank one ---------*- C++ -*-===//

#ifndef DTENSOR_DIALECT_DTENSOR_TRANSFORMS_PASSES_H
#define DTENSOR_DIALECT_DTENSOR_TRANSFORMS_PASSES_H

#include "mlir/Pass/Pass.h"

namespace mlir::dtensor {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"

} // namespace mlir::dtensor

#endif // DTENSOR_DIALECT_DTENSOR_TRANSFORMS_PASSES_H
