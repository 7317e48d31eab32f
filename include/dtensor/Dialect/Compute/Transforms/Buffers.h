//===- Buffers.h - The sizes and origins of buffers -------------*- C++ -*-===//
//
// What bufferization, memory planning and code generation ask about a buffer.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_COMPUTE_TRANSFORMS_BUFFERS_H
#define DTENSOR_DIALECT_COMPUTE_TRANSFORMS_BUFFERS_H

#include "mlir/Analysis/DataFlowFramework.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

#include <memory>

namespace mlir::dtensor {

/// Fails with a message unless `function` is one block, with no tensor or
/// buffer made inside a nested region.
LogicalResult verifyStraightLine(func::FuncOp function);

/// What --dtensor-resolve-sizes does.
LogicalResult resolveSizes(func::FuncOp function);

/// Erases the unused ops of `function`'s body that have no effect.
void eraseDeadOps(func::FuncOp function);

/// The bytes that an integer, index or float takes in memory.
int64_t getElementBytes(Type elementType);

/// Whether the elements lie in row-major order with no gaps.
bool isDense(MemRefType type);

/// A new dense buffer with the shape of `buffer`.
Value allocateLike(OpBuilder &builder, Location loc, Value buffer);

/// A new dense buffer with the contents of `buffer`.
Value copyToDense(OpBuilder &builder, Location loc, Value buffer);

/// The allocation of which `buffer` is all, in the same order; or null.
memref::AllocOp getWholeAllocation(Value buffer);

/// Upper bounds, over all ranks, on the sizes of a function's buffers.
class BufferBounds {
public:
  explicit BufferBounds(func::FuncOp function) : function(function) {}

  /// For a `memref.alloc` or a `memref.view`. Fails with a message if the size
  /// has no bound or is too large to address.
  FailureOr<int64_t> getMaxBytes(Value buffer);

private:
  std::optional<int64_t> getUpperBound(Value size);

  func::FuncOp function;
  /// Null until a size is dynamic.
  std::unique_ptr<DataFlowSolver> solver;
};

} // namespace mlir::dtensor

#endif // DTENSOR_DIALECT_COMPUTE_TRANSFORMS_BUFFERS_H
