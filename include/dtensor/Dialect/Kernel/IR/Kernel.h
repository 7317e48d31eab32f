//===- Kernel.h - The kernel dialect ----------------------------*- C++ -*-===//
//
// Ops that say what runs as one kernel or library call.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_KERNEL_IR_KERNEL_H
#define DTENSOR_DIALECT_KERNEL_IR_KERNEL_H

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/Interfaces/DestinationStyleOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include "dtensor/Dialect/Kernel/IR/KernelDialect.h.inc"
#include "dtensor/Dialect/Kernel/IR/KernelEnums.h.inc"

#define GET_ATTRDEF_CLASSES
#include "dtensor/Dialect/Kernel/IR/KernelAttrs.h.inc"

#define GET_OP_CLASSES
#include "dtensor/Dialect/Kernel/IR/KernelOps.h.inc"

namespace mlir::kernel {

/// If `yielded` is `accumulator`, an output argument of a linalg body, combined
/// with another value by one associative op, returns that op. Otherwise null.
Operation *findCombiner(BlockArgument accumulator, Value yielded);

/// Moves `ops`, which are on tensors and in an order that can run, into a new
/// dispatch at the insertion point. What they use must be defined before that
/// point, and their other users must come after it.
///
/// A value that only `ops` use becomes private, unless it is one of `stored`.
/// Any other becomes a result, so none of `ops` may update it.
DispatchOp wrapInDispatch(OpBuilder &builder, ArrayRef<Operation *> ops,
                          ArrayRef<Value> stored = {});

/// Whether `op` is a generic or a dispatch that copies its only input to its
/// only output.
bool isCopy(Operation *op);

/// Whether the owner of `operands`, a generic or a dispatch, accesses each only
/// at the element that it is computing. One may then be written over another.
bool areAccessedElementwise(ArrayRef<OpOperand *> operands);

/// If `value` is the result of a destination-style op or of a view, returns the
/// operand in whose memory it lies. Otherwise returns null.
OpOperand *getDestination(Value value);
/// Follows `getDestination` to the tensor in whose memory `value` is computed.
Value getRoot(Value value);

} // namespace mlir::kernel

#endif // DTENSOR_DIALECT_KERNEL_IR_KERNEL_H
