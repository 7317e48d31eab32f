//===- LoopGroup.h - Generics that one kernel can run -----------*- C++ -*-===//
//
// The members of a group share *axes*: each loop that runs more than once is
// matched to one, through the tensors that the members have in common. A group
// is valid in one of two forms.
//
// In the *single* form, all members have the same axes, and none reads the
// result of a reduction. They become one generic.
//
// In the *rows* form, all members have the axes that select a row. A member's
// other axes are its columns, which need not be those of the others. Members
// may read what earlier ones have reduced a row to. They become a few generics,
// called sweeps, that a kernel takes each row through.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_DISPATCH_LOOPGROUP_H
#define DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_DISPATCH_LOOPGROUP_H

#include "../PassDetail.h"
#include "Cluster.h"
#include "dtensor/Analysis/Shapes.h"

namespace mlir::dtensor {

/// A generic that computes one slice of a tensor, as for a concatenation.
struct Piece {
  /// Matches only if nothing else uses the tensor that the slice goes into.
  static std::optional<Piece> match(linalg::GenericOp op);
  /// The generic that computes the piece before this one, or null.
  linalg::GenericOp getPrevious() const;

  tensor::ExtractSliceOp slice;
  tensor::InsertSliceOp insertion;
};

class LoopGroup {
public:
  /// A set of axes, with a bit for each.
  using AxisSet = uint32_t;
  static constexpr unsigned maxAxes = 32;

  struct Member {
    /// How `operand` is indexed, in terms of the axes.
    AffineMap getIndices(OpOperand &operand) const;
    /// The axes that index `operand`.
    AxisSet getAxes(OpOperand &operand) const;
    /// The axes over which some result is reduced.
    AxisSet getReduced() const;

    mutable linalg::GenericOp op;
    /// The axis of each loop of `op`, or 0 if the loop runs once.
    SmallVector<AffineExpr> loops;
    AxisSet axes = 0;
  };

  LoopGroup(Shapes &shapes, const FormDispatchesPassOptions &options)
      : shapes(&shapes), options(&options) {}

  /// Returns null if `op` can be in a group, and otherwise the reason.
  static const char *whyAlone(linalg::GenericOp op);
  /// Estimates the bytes that adding `op` keeps from being moved. It is nullopt
  /// if `op` has nothing in common with the members.
  std::optional<double> getSavedBytes(linalg::GenericOp op) const;
  /// Adds `op` and returns null, or else returns the reason why not and leaves
  /// the group unusable. The caller must check the `Gap` of `getOps`.
  const char *add(linalg::GenericOp op);

  /// Adds the generic that a library applies to the result of the only member,
  /// a matmul. The caller must check that a library can.
  const char *addEpilogue(linalg::GenericOp op);

  /// The members, and the ops that join their pieces.
  SmallVector<Operation *> getOps() const;

  /// Replaces the members, which `gap` lies between, by a dispatch.
  kernel::DispatchOp build(const Gap &gap);

private:
  friend class SweepsBuilder;

  struct Axis {
    AffineExpr size;
    /// The size if it is a constant, and otherwise an estimate.
    int64_t typical;
    bool isStatic;
  };

  const Member *findMember(Operation *op) const;
  /// The members' pieces that come directly before or after that of `op`.
  SmallVector<const Member *> findNeighbours(linalg::GenericOp op) const;
  Axis describeLoop(linalg::GenericOp op, unsigned loop) const;
  std::optional<Member> matchLoops(linalg::GenericOp op);
  double count(AxisSet set) const;
  /// Lists `set` in the order in which it indexes memory, outermost first.
  SmallVector<unsigned> sort(AxisSet set) const;

  const char *append(linalg::GenericOp op);
  const char *checkDependences() const;
  const char *checkPieces() const;
  const char *checkSingle() const;
  const char *checkRows(AxisSet candidate) const;
  const char *checkRowsMember(const Member &member, AxisSet candidate) const;
  const char *checkColumnSum(const Member &member, AxisSet candidate) const;
  /// Whether the kernel for these rows would be faster than separate ones.
  const char *checkRowsPay(AxisSet candidate) const;
  const char *chooseForm();

  Shapes *shapes;
  const FormDispatchesPassOptions *options;
  SmallVector<Axis> axes;
  SmallVector<Member, 2> members;
  /// The axes of a row in the rows form, and nullopt in the single form.
  std::optional<AxisSet> rows;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_DISPATCH_LOOPGROUP_H
