//===- Symbols.h - The symbols of a program's module ------------*- C++ -*-===//

#ifndef DTENSOR_LIB_CONVERSION_PROGRAM_SYMBOLS_H
#define DTENSOR_LIB_CONVERSION_PROGRAM_SYMBOLS_H

#include "dtensor/Dialect/Program/IR/Program.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::dtensor {

inline constexpr StringLiteral entryPointName = "dtensor_main";

/// What an outline pass leaves in a module, besides the kernels.
struct OutlinedProgram {
  /// Fails with a message if `module` has not been outlined.
  static FailureOr<OutlinedProgram> find(ModuleOp module);

  func::FuncOp function;
  program::ManifestOp manifest;
};

/// Erases the unused ops in `body` that have no effect, at any depth.
void eraseTriviallyDeadOps(Region &body);

/// Adds an aligned global with `bytes` before `position`, for the runtime to
/// look up.
void exportBytes(Operation *position, StringRef name, StringRef bytes);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_PROGRAM_SYMBOLS_H
