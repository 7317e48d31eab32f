//===- Buffers.h - The origins and lifetimes of buffers ---------*- C++ -*-===//
//
// Helpers on per-rank functions and their buffers, which bufferization, memory
// planning and code generation share.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_ANALYSIS_BUFFERS_H
#define DTENSOR_ANALYSIS_BUFFERS_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

namespace mlir::dtensor {

/// Marks a result that may share the buffer of the argument that it updates. It
/// also marks the copy from that argument to the result. See
/// --dtensor-alias-results.
inline constexpr StringLiteral inPlaceAttrName = "compute.in_place";

/// Marks the allocation of a region that the runtime registers with NCCL. See
/// --dtensor-plan-memory.
inline constexpr StringLiteral registeredAttrName = "compute.registered";

/// The Python package keeps a GPU's workspace of up to this size between calls,
/// with all its regions, so releasing one of those would free nothing.
inline constexpr int64_t maxKeptWorkspaceBytes = 256 << 20;

/// Emits an error unless `function` is partitioned and is one block of
/// well-formed ops, with no call, and no tensor or buffer made inside a nested
/// region other than a dispatch's.
LogicalResult verifyStraightLine(func::FuncOp function);

/// Erases the unused ops of `function`'s body that have no effect.
void eraseDeadOps(func::FuncOp function);

/// The argument of the function that `use` gives a new value, or null.
Value getWrittenArgument(OpOperand &use);

/// Whether the elements lie in row-major order with no gaps.
bool isDense(MemRefType type);

/// A new dense buffer with the shape of `buffer`.
Value allocateLike(OpBuilder &builder, Location loc, Value buffer);

/// A new dense buffer with the contents of `buffer`.
Value copyToDense(OpBuilder &builder, Location loc, Value buffer);

/// Looks through casts and reshapes of `buffer`, which keep all its elements in
/// order, and returns the buffer beneath them.
Value getWholeSource(Value buffer);

/// The result of `getWholeSource` if that is an allocation, and otherwise null.
memref::AllocOp getWholeAllocation(Value buffer);

/// The first and the last op of a function's body that access a buffer,
/// directly or through a view. Both are null if no op does.
struct Lifetime {
  Operation *first = nullptr, *last = nullptr;
};

/// The lifetime of each buffer argument and of each allocation.
DenseMap<Value, Lifetime> findLifetimes(func::FuncOp function);

} // namespace mlir::dtensor

#endif // DTENSOR_ANALYSIS_BUFFERS_H
