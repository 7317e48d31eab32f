//===- ConstantAttrs.h - Constant weights as arguments ----------*- C++ -*-===//
//
// --dtensor-import-constants makes a constant weight an argument, so that it
// gets a layout as any other does. The argument keeps the value, and the
// program holds it: no caller passes it.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_DTENSOR_IR_CONSTANTATTRS_H
#define DTENSOR_DIALECT_DTENSOR_IR_CONSTANTATTRS_H

#include "mlir/IR/BuiltinAttributes.h"

namespace mlir::dtensor {

namespace attr_names {
/// On an argument: its global value. Only sizes may follow such arguments.
inline constexpr StringLiteral constant = "dtensor.constant";
} // namespace attr_names

/// How many arguments of `function` are constants.
unsigned getNumConstants(Operation *function);

/// The paths by which a plan knows the constant that `op` defines: its
/// `dtensor.parameter`, or else the name of the global or of the resource. Null
/// if it has none, or if `op` defines no constant tensor.
ArrayAttr getConstantPaths(Operation *op);

/// The value of `op` if it is a constant tensor or an immutable global.
ElementsAttr getConstantElements(Operation *op);

} // namespace mlir::dtensor

#endif // DTENSOR_DIALECT_DTENSOR_IR_CONSTANTATTRS_H
