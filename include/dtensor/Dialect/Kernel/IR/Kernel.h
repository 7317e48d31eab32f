//===- Kernel.h - The kernel dialect ----------------------------*- C++ -*-===//
//
// Work on buffers that one kernel or library call does.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_KERNEL_IR_KERNEL_H
#define DTENSOR_DIALECT_KERNEL_IR_KERNEL_H

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include "dtensor/Dialect/Kernel/IR/KernelDialect.h.inc"

#define GET_OP_CLASSES
#include "dtensor/Dialect/Kernel/IR/KernelOps.h.inc"

namespace mlir::kernel {

/// The associative op that alone updates `accumulator`, an output of a linalg
/// body, to give `yielded`; or null.
Operation *findCombiner(BlockArgument accumulator, Value yielded);

} // namespace mlir::kernel

#endif // DTENSOR_DIALECT_KERNEL_IR_KERNEL_H
