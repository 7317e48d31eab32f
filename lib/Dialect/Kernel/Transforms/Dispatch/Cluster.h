//===- Cluster.h - Moving ops on tensors together ---------------*- C++ -*-===//
//
// The members of a dispatch must be adjacent. They move down to the last of
// them, and the ops in between that depend on one move after it:
//
//   a = member            x = f(input)
//   x = f(input)          a = member
//   y = g(a)        ->    b = member(x)
//   b = member(x)         y = g(a)
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_DISPATCH_CLUSTER_H
#define DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_DISPATCH_CLUSTER_H

#include "dtensor/Analysis/Shapes.h"
#include "mlir/IR/Operation.h"
#include "llvm/ADT/SetVector.h"

namespace mlir::dtensor {

/// How many launches a pass looks past for the next member. This keeps it
/// linear in the size of the function.
inline constexpr size_t maxLaunchesCrossed = 32;

/// How many more bytes may be alive at once for the sake of one launch less.
inline constexpr double maxBytesKeptAlive = 2 << 20;

/// Whether `op` takes a launch, unlike a view, a scalar op, or the fill that
/// starts a reduction.
bool isLaunch(Operation *op);

/// Whether `op` starts a collective or waits for one.
bool isCollective(Operation *op);

/// The most bytes that `tensors` have on any rank, at the typical sizes. It is
/// infinite if a size has no bound.
double countBytes(ValueRange tensors, Shapes &shapes);

/// What lies between the members of a cluster.
class Gap {
public:
  /// `members` are in one block, and `first` is the earliest of them.
  Gap(Operation *first, ArrayRef<Operation *> members);

  /// Whether `next` could run at the same time as all of `earlier`, as far as
  /// their own operands and results say.
  static bool areIndependent(ArrayRef<Operation *> earlier, Operation *next);

  /// Moves the later `op`, which must overwrite nothing, up to the last member.
  /// Returns false if it needs a launch, or a deferred op, that it would pass.
  bool hoist(Operation *op) const;

  /// Whether moving the members together keeps more memory alive than it is
  /// worth, if it spares `savedBytes` of memory traffic. The chunks of a loss,
  /// for one, have been split so that their logits need not coexist.
  bool holdsTooMuch(Shapes &shapes, double savedBytes = 0) const;

  /// Moves the deferred ops, and returns the op before which the members go.
  Operation *makeRoom() const;

  /// Null if the members can be moved together, and otherwise the reason.
  const char *obstacle = nullptr;
  /// The members in program order.
  SmallVector<Operation *> ordered;
  /// The ops that must move after the members.
  SmallVector<Operation *> deferred;
  /// The launches between the members, deferred or not.
  size_t numCrossed = 0;
  bool crossesCollective = false;
  /// Whether some deferred launch would move across a collective.
  bool changesOverlap = false;
};

/// Emits a missed remark, which says why `op` is not fused with `other`.
void remarkOnMissedFusion(Operation *op, Operation *other, StringRef reason);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_DISPATCH_CLUSTER_H
