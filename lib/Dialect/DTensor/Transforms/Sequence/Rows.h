//===- Rows.h - Ops that treat rows independently ---------------*- C++ -*-===//
//
// The "rows" of a tensor are its leading dimensions, such as [batch, sequence].
// This file recognizes the ops that treat rows independently or only sum over
// them, and rewrites those to work on rows that are flattened and sharded:
//
//   y = norm(x) : 2x8x4          f = collapse_shape(x)           : 16x4
//                          ->    g = norm(redistribute(f))       : shard(0)
//                                y = expand_shape(redistribute(g))
//
// Between two such ops the rows stay flat and sharded. Sharding the sequence of
// each batch element instead would need a transpose around every collective.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_SEQUENCE_ROWS_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_SEQUENCE_ROWS_H

#include "dtensor/Analysis/Shapes.h"

namespace mlir::dtensor {

/// The dimension that the rows of some tensors flatten to.
struct Rows {
  /// The rows that the first `rank` dimensions of `tensor` make. Returns
  /// nothing if flattening them would move data between ranks.
  static std::optional<Rows> of(Value tensor, unsigned rank, Shapes &shapes);
  /// The fewest leading dimensions of `tensor` that make these rows, or 0.
  unsigned getRank(Value tensor, Shapes &shapes) const;

  AffineExpr count;
  /// The size in a type: `count`, or `ShapedType::kDynamic`.
  int64_t size;
  DimSplit split;
};

/// An op that can run on flattened rows, and on any shard of them.
struct RowOp {
  /// Matches `op`, given that its operand or result `known` has `rows`.
  static std::optional<RowOp> match(Operation *op, Value known,
                                    const Rows &rows, Shapes &shapes);
  /// Whether `result` has the rows. If not, it is a sum over them.
  bool keepsRows(OpResult result) const;

  /// The operands that have the rows, destinations included.
  SmallVector<OpOperand *> operands;
  /// For a linalg op, the loops over the rows, outermost first.
  SmallVector<unsigned> loops = {};
  /// Whether to shard the rows, and not only to flatten them.
  bool isSharded = true;
};

using RowOps = DenseMap<Operation *, RowOp>;

/// Rewrites `ops` to work on flattened rows, which are also split over `axis`
/// for those that are to be sharded. All other ops keep their operands' types.
void flattenRows(Block &body, const RowOps &ops, const Rows &rows,
                 unsigned axis, Shapes &shapes);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_SEQUENCE_ROWS_H
