//===- Flow.h - The flow dialect --------------------------------*- C++ -*-===//
//
// Loops and branches whose bodies are functions of one block.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_FLOW_IR_FLOW_H
#define DTENSOR_DIALECT_FLOW_IR_FLOW_H

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/SymbolTable.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"

#include "dtensor/Dialect/Flow/IR/FlowDialect.h.inc"

#define GET_OP_CLASSES
#include "dtensor/Dialect/Flow/IR/FlowOps.h.inc"

namespace mlir::flow {

/// The dialect's description in FlowOps.td says what each means.
inline constexpr StringLiteral regionAttrName = "flow.region";
inline constexpr StringLiteral inputAttrName = "flow.input";

/// How deeply loops and branches may nest. Choosing a loop's layouts tries its
/// body several times, so the time grows exponentially with the depth.
inline constexpr unsigned maxDepth = 8;

/// Whether `op` is a region function, or an scf op that --flow-inline has made.
bool isRegion(Operation *op);

/// Whether there is a `flow.run` in `op`.
bool containsRun(Operation *op);

/// The body of `function`, and the blocks of the scf ops that --flow-inline has
/// put into it. A block comes after those that it holds.
SmallVector<Block *> getHostBlocks(Operation *function);

/// Emits an error unless each region function is called at most once, and they
/// nest at most `maxDepth` deep.
LogicalResult verifyNesting(ModuleOp module);

} // namespace mlir::flow

#endif // DTENSOR_DIALECT_FLOW_IR_FLOW_H
