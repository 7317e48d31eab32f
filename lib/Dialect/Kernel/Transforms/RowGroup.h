//===- RowGroup.h - Generics on their way into a kernel.rows ----*- C++ -*-===//
//
// A group starts from a reduction, whose loops say what the rows and columns
// are. Another generic's loops are matched to those through the buffers that it
// shares with the group, seen through reshapes that only add or drop sizes
// of 1.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_ROWGROUP_H
#define DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_ROWGROUP_H

#include "Reordering.h"
#include "dtensor/Dialect/Kernel/IR/Kernel.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace mlir::dtensor {

class RowGroup {
public:
  /// Nothing if `reduction` and its fills could not be stages.
  static std::optional<RowGroup> start(linalg::GenericOp reduction);

  /// Adds `op` and its fills if they can be stages. The caller sees to it that
  /// they can be moved to the last stage.
  bool add(linalg::GenericOp op);

  /// In program order.
  SmallVector<linalg::GenericOp> getStages() const;
  ArrayRef<int64_t> getRows() const { return ArrayRef(shape).take_front(rank); }
  ArrayRef<int64_t> getColumns() const {
    return ArrayRef(shape).drop_front(rank);
  }
  /// Whether some operand has whole rows, one after another.
  bool hasContiguousRows() const;

  /// Replaces the stages with one op, where the last was.
  kernel::RowsOp build();

private:
  struct Access {
    Value buffer;
    AffineMap map;
    bool reads, writes;
  };
  struct Stage {
    linalg::GenericOp op;
    /// For each loop of `op`, a loop of the group or 0.
    SmallVector<AffineExpr> loops;
    size_t numLoops;
    /// For each operand, in terms of the group's loops.
    SmallVector<Access> accesses;
  };

  std::optional<SmallVector<AffineExpr>> matchLoops(linalg::GenericOp op) const;
  bool insert(linalg::GenericOp op, SmallVector<AffineExpr> loops);
  bool insertFills(linalg::GenericOp op);
  bool isValidOutput(Stage stage, OpOperand &output) const;
  bool endsInLastColumn(AffineMap map) const;
  bool isValid() const;

  /// The extents of the rows' loops, of which there are `rank`, then of the
  /// columns'. None is 1.
  SmallVector<int64_t> shape;
  size_t rank = 0;
  SmallVector<Stage, 0> stages;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_ROWGROUP_H
