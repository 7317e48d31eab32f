//===- Passes.h - Into region functions, and back ---------------*- C++ -*-===//

#ifndef DTENSOR_DIALECT_FLOW_TRANSFORMS_PASSES_H
#define DTENSOR_DIALECT_FLOW_TRANSFORMS_PASSES_H

#include "mlir/Pass/Pass.h"

namespace mlir::flow {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "dtensor/Dialect/Flow/Transforms/Passes.h.inc"

/// Lets One-Shot Bufferize handle `flow.run`.
void registerBufferizationModel(DialectRegistry &registry);

} // namespace mlir::flow

#endif // DTENSOR_DIALECT_FLOW_TRANSFORMS_PASSES_H
