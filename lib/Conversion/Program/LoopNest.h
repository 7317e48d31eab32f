//===- LoopNest.h - A kernel as loops and strides ---------------*- C++ -*-===//
//
// The target-neutral form of a linalg.generic on buffers. Indexing maps and
// memref layouts are multiplied out, so that each loop just moves each pointer
// by a stride. Then loops that run once are dropped and neighbours are merged:
// any elementwise op on dense buffers is a single loop.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_PROGRAM_LOOPNEST_H
#define DTENSOR_LIB_CONVERSION_PROGRAM_LOOPNEST_H

#include "Program/Views.h"

namespace mlir::linalg {
class GenericOp;
class IndexOp;
} // namespace mlir::linalg

namespace mlir::dtensor {

struct Loop {
  Size extent = 1;
  /// How far one iteration moves each access.
  SmallVector<Size, 4> strides;
};

/// An offset for each access.
using Position = Values;

/// The position after `index` iterations of `loop`.
Position advance(CodeBuilder &builder, const Position &position,
                 const Loop &loop, Value index);

/// Runs `body` at each position of `loops` in turn, carrying `state`.
Values sweep(CodeBuilder &builder, ArrayRef<Loop> loops, const Position &start,
             ValueRange state,
             function_ref<Values(const Position &, ValueRange state)> body);

Size countIterations(ArrayRef<Loop> loops);

/// Something that the body gets anew in each iteration.
struct Access {
  /// The block argument, or the result of a linalg.index.
  Value value;
  /// Null for an index, which is the offset itself.
  Value pointer;

  /// The rest is for outputs. One that no carried loop moves stays in a
  /// register; any other is loaded and stored in every iteration.
  bool isAccumulator = false;
  /// If not null, an accumulator starts from this, not from memory.
  Value initial;
  /// The associative op that alone updates an accumulator, if there is one.
  Operation *combiner = nullptr;
};

/// The loops of `op`, which move no access yet.
SmallVector<Loop> getLoops(linalg::GenericOp op, const HostValues &values);

/// Gives each of `loops` a stride for `operand`, which is a generic's. Fails
/// with a message if its indexing map is not linear.
FailureOr<Access> addAccess(MutableArrayRef<Loop> loops, OpOperand &operand,
                            const HostValues &values, CodeBuilder &host);
Access addAccess(MutableArrayRef<Loop> loops, linalg::IndexOp index);

/// Makes one loop of each two where the outer goes on where the inner stops.
void mergeNeighbours(SmallVectorImpl<Loop> &loops);

/// Puts the loops that move the first access furthest first, and merges them.
void sortAndMerge(SmallVectorImpl<Loop> &loops);

struct LoopNest {
  /// Fails with a message if an indexing map is not linear.
  static FailureOr<LoopNest> get(linalg::GenericOp op, const HostValues &values,
                                 CodeBuilder &host);

  bool isEmpty() const;
  ArrayRef<Access> getOutputs() const {
    return ArrayRef(accesses).take_front(numOutputs);
  }

  /// Loops whose iterations write different elements, outermost first.
  SmallVector<Loop, 4> parallel;
  /// The others, in their original order. They run inside the parallel ones.
  SmallVector<Loop, 2> carried;
  /// Whether the carried loops may run in any order.
  bool isReassociable = true;

  /// The outputs, then the inputs that are used, then the indices.
  SmallVector<Access, 4> accesses;
  size_t numOutputs = 0;
  Block *body = nullptr;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_PROGRAM_LOOPNEST_H
