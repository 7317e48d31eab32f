//===- Passes.h - From planned buffers to code ------------------*- C++ -*-===//
//
// The passes that turn the per-rank function, once its memory is planned, into
// a program in the LLVM dialect.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_CONVERSION_PASSES_H
#define DTENSOR_CONVERSION_PASSES_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace mlir::dtensor {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "dtensor/Conversion/Passes.h.inc"

} // namespace mlir::dtensor

#endif // DTENSOR_CONVERSION_PASSES_H
