//===- RowKernels.h - Code for top_k, scan and scatter ----------*- C++ -*-===//
//
// Each of these ops works on its rows, the lines along its `dim`,
// independently. This file has scalar code for one row, and the helpers that
// the GPU also uses when many threads share a row.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_CODEGEN_ROWKERNELS_H
#define DTENSOR_LIB_CONVERSION_CODEGEN_ROWKERNELS_H

#include "Codegen/BodyTranslator.h"
#include "Codegen/LoopNest.h"
#include "dtensor/Sharding/Layout.h"

namespace mlir::dtensor {

struct Row {
  Value load(Value index) const { return builder.load(at(index), element); }
  void store(Value index, Value value) const {
    builder.store(value, at(index), element);
  }
  Value at(Value index) const {
    return builder.address(start, element, builder.mul(index, stride));
  }

  CodeBuilder &builder;
  Type element;
  Value start, length, stride;
};

/// The loops over the rows of `op`, with a stride for each of its operands.
SmallVector<Loop> getRowLoops(Operation *op, const HostValues &values);

/// The row at `position` of each operand of `op`.
std::vector<Row> getRows(CodeBuilder &builder, KernelContext &context,
                         Operation *op, ArrayRef<Value> position);

/// An element, and its original index in its row.
struct Entry {
  Value value, index;
};

/// Whether top_k puts `a` before `b`.
Value comesFirst(CodeBuilder &builder, Entry a, Entry b, bool smallest);

/// The arith op with which a scan combines values of the register type `type`.
arith::AtomicRMWKind getArithKind(Reduction reduction, Type type);

/// Builds `a + b`, rounded to `element`, as an accumulating scatter does.
Value addElements(CodeBuilder &builder, Type element, Value a, Value b);

/// Builds whether the index `target` is below `length`, and reports an error at
/// run time if it does not.
Value checkTarget(CodeBuilder &builder, KernelContext &context,
                  Operation *scatter, Value target, Value length);

/// Applies the update at `slot` in the `rows` of a `compute.scatter`.
void emitUpdate(CodeBuilder &builder, KernelContext &context,
                Operation *scatter, ArrayRef<Row> rows, Value slot);

/// Emits the code for the row at `position`.
void emitRow(CodeBuilder &builder, KernelContext &context, Operation *op,
             const Position &position);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_CODEGEN_ROWKERNELS_H
