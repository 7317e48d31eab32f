//===- Passes.h - Saying what the compiler did ------------------*- C++ -*-===//
//
// The passes that --dtensor-explain adds to the others. docs/explain.md lists
// their remarks.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_EXPLAIN_PASSES_H
#define DTENSOR_EXPLAIN_PASSES_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Pass/Pass.h"

namespace mlir::dtensor {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "dtensor/Explain/Passes.h.inc"

} // namespace mlir::dtensor

#endif // DTENSOR_EXPLAIN_PASSES_H
