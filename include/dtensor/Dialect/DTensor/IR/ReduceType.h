//===- ReduceType.h - The type in which ranks sum a tensor ------*- C++ -*-===//
//
// An op on bf16 or f16 computes in f32 and rounds its result. That rounding is
// an `arith.truncf` marked `fastmath<contract>`, and the compiler may apply it
// to each rank's term of a sum, or put it off. An unmarked one is a cast that
// the model asked for, which applies to the complete value and always stays.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_DTENSOR_IR_REDUCETYPE_H
#define DTENSOR_DIALECT_DTENSOR_IR_REDUCETYPE_H

#include "mlir/IR/Operation.h"

namespace mlir::dtensor {

namespace attr_names {
/// On a function or a module: a float type. No sum is sent in a narrower one.
inline constexpr StringLiteral reduceType = "dtensor.reduce_dtype";
} // namespace attr_names

LogicalResult verifyReduceType(Operation *op, Attribute value);

/// The type in which the function around `op` sends the terms of a sum whose
/// elements have the type `element`.
Type getReduceType(Operation *op, Type element);

/// Whether the ranks may round their terms of a sum to `element` before they
/// send them. A term can be far larger than the sum and overflow f16, so that
/// takes a `dtensor.reduce_dtype` of f16. bf16 has the range of f32.
bool mayRoundTerms(Operation *op, Type element);

} // namespace mlir::dtensor

#endif // DTENSOR_DIALECT_DTENSOR_IR_REDUCETYPE_H
