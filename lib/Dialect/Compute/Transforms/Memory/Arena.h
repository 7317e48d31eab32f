//===- Arena.h - Temporary buffers in one allocation ------------*- C++ -*-===//
//
// With symbolic sizes, the buffers are arranged once, for large values of the
// sizes. That fixes which buffer lies above which, and a prologue computes the
// offsets for the actual sizes by stacking the buffers in that order.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_MEMORY_ARENA_H
#define DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_MEMORY_ARENA_H

#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Analysis/Sizes.h"

#include <map>

namespace mlir::dtensor {

inline bool overlap(const Lifetime &a, const Lifetime &b) {
  return !a.last->isBeforeInBlock(b.first) && !b.last->isBeforeInBlock(a.first);
}

struct Temporary {
  /// An allocation that is this rank's block of a collective's stacked buffer.
  struct Block {
    memref::AllocOp alloc;
    AffineExpr bytes;
    /// The axes of the collective's group.
    Axes axes;
  };

  memref::AllocOp alloc;
  Lifetime lifetime;
  AffineExpr bytes = {};
  /// Other allocations at the same address, because an op works in place.
  SmallVector<memref::AllocOp, 1> aliases = {};
  std::optional<Block> ownBlock = {};
};

/// The workspace, or a region. Buffers that are never live at the same time may
/// share its memory.
class Arena {
public:
  explicit Arena(Sizes &sizes) : sizes(&sizes) {}

  /// Puts `next` in the lowest gap that fits, which keeps reusing the bytes
  /// that are still in cache. Buffers must come in the order of their first
  /// uses, or in the reverse order of their last.
  void add(const Temporary &next);
  /// Like `add`, but returns false and does nothing if the arena would grow.
  bool addIfRoom(const Temporary &next);

  bool empty() const { return slots.empty(); }
  int64_t getBytes(Sizes::Sample sample) const;

  /// Allocates the arena at `builder`, and turns its buffers into views of it.
  memref::AllocOp build(OpBuilder builder, Location loc) const;

private:
  struct Slot {
    Temporary temporary;
    /// The buffer's byte range at the large sizes.
    Interval planned = {};
    /// The slots directly below this one that are live at the same time. This
    /// buffer starts after they end, and so also after the buffers below them.
    SmallVector<size_t, 2> below = {};
    bool isBelowAnother = false;
  };

  bool addBelow(const Temporary &next, int64_t limit);
  /// The indices of the slots, from the lowest up.
  SmallVector<size_t> getUpwards() const;

  Sizes *sizes;
  SmallVector<Slot, 0> slots;
  /// By their planned offsets, the slots that are live with the latest buffer.
  std::map<int64_t, size_t> live;
  int64_t plannedBytes = 0;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_MEMORY_ARENA_H
