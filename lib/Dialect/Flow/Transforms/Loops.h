//===- Loops.h - One form for scf.for and scf.while -------------*- C++ -*-===//
//
// Both become a loop that tests its condition after its body:
//
//   for (i = a; i < b; i += s) f(i)    if (a < b) do f(i) while ((i += s) < b)
//   while (test(x)) x = f(x)           if (test(x)) do x = f(x) while (test(x))
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_FLOW_TRANSFORMS_LOOPS_H
#define DTENSOR_LIB_DIALECT_FLOW_TRANSFORMS_LOOPS_H

#include "dtensor/Analysis/Shapes.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::flow {

struct RotatedLoop {
  /// Its first region is the body, which forwards the next value of each of its
  /// arguments. Its second region is empty, so it is not valid IR.
  scf::WhileOp op;
  /// Whether the body runs at all.
  Value enters;
  /// The number of iterations for which costs are estimated.
  int64_t trips;
  /// The range [low, high) of the first argument, if that is a counter with
  /// constant bounds.
  DenseI64ArrayAttr range = {};
};

/// Replaces `loop`, which is an `scf.for` or an `scf.while`. Emits an error if
/// its step is a constant that is not positive.
FailureOr<RotatedLoop> rotateLoop(Operation *loop, dtensor::Shapes &shapes);

} // namespace mlir::flow

#endif // DTENSOR_LIB_DIALECT_FLOW_TRANSFORMS_LOOPS_H
