//===- SkinnyGroup.h - The ops that join a skinny matmul --------*- C++ -*-===//
//
// A group starts as large as local rules allow: the matmul's siblings, what
// makes their activations, and all that follows from their results. Then the
// ops that keep it from being one kernel are left out, one at a time.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_SKINNY_SKINNYGROUP_H
#define DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_SKINNY_SKINNYGROUP_H

#include "../Dispatch/Cluster.h"
#include "dtensor/Analysis/BufferBounds.h"
#include "dtensor/Dialect/Kernel/Transforms/SkinnyPlan.h"

namespace mlir::dtensor {

/// Answers questions about the sizes of ops, for all ranks and all sizes.
class SkinnySizes {
public:
  explicit SkinnySizes(func::FuncOp function)
      : shapes(function), bounds(function, shapes) {}

  /// An upper bound on the iterations of `loops` of `op`, or null. The loops
  /// are those of `getLoopMaps`.
  AffineExpr getMaxCount(Operation *op, ArrayRef<unsigned> loops);
  /// The same for all its loops.
  AffineExpr getMaxCount(linalg::GenericOp op);
  AffineExpr getMaxSize(Value tensor, int64_t dim) {
    return bounds.getMaxSize(tensor, dim);
  }
  /// False if either is null, or if there is no proof.
  bool isAtMost(AffineExpr count, AffineExpr limit);
  bool isAtMost(AffineExpr count, int64_t limit) {
    return isAtMost(count, shapes.constant(limit));
  }
  /// Whether a plan can trace the view `op`, and is right in assuming that it
  /// takes all of each dynamic dimension.
  bool canTrace(Operation *op);

  Shapes shapes;

private:
  BufferBounds bounds;
};

/// Returns the generic or grouped matmul `op` as a skinny one. Otherwise sets
/// `reason`.
std::optional<SkinnyMatmul> matchSkinny(Operation *op, SkinnySizes &sizes,
                                        StringRef &reason);

/// What lies between `members`, which are in one block.
Gap getGap(const DenseSet<Operation *> &members);

/// Gives `op` new inits in place of slices, for the results that `isPrivate`.
/// Such a result need not be computed in the slice that it is inserted at.
/// Calls `erase` on each slice that is then unused.
void giveOwnInits(linalg::GenericOp op, function_ref<bool(Value)> isPrivate,
                  function_ref<void(Operation *)> erase);

class SkinnyGroup {
public:
  using Obstacle = SkinnyPlan::Obstacle;

  SkinnyGroup(const SkinnyMatmul &first, SkinnySizes &sizes);

  /// Chooses the members. Tells `onLeftOut` of each op that it leaves out, and
  /// returns false if that is the first matmul itself.
  bool choose(function_ref<void(const Obstacle &)> onLeftOut);

  /// The ops around the first matmul that the group may take or move across, in
  /// order.
  SetVector<Operation *> window;
  SmallVector<SkinnyMatmul, 3> matmuls;
  DenseSet<Operation *> members;
  /// The members that depend on a matmul.
  DenseSet<Operation *> epilogue;
  /// The values that the kernel stores. One that is a slice needs a copy.
  SetVector<Value> results;
  /// The values that it stores to read them itself.
  SetVector<Value> staged;

private:
  void addMatmuls();
  bool addProducer(Value tensor);
  bool chargeFor(linalg::GenericOp op);
  void addMember(Operation *op);
  bool leadsToMatmul(Operation *op);
  bool reducesHeads(linalg::GenericOp op);
  bool fitsGroups(linalg::GenericOp op);
  bool joinsEpilogue(Operation *op);
  void findResults();
  std::optional<Obstacle> findCycle();
  std::optional<Obstacle> findSharedDestination();
  std::optional<Obstacle> findFixedOp();
  bool isAvailable(Operation *op) const {
    return window.contains(op) && !leftOut.contains(op);
  }

  SkinnyMatmul first;
  SkinnySizes &sizes;
  DenseSet<Operation *> leftOut;
  /// What the prologue costs for each element of the activations.
  int64_t prologueCost = 0;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_SKINNY_SKINNYGROUP_H
