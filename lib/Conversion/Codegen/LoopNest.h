//===- LoopNest.h - A kernel as loops and strides ---------------*- C++ -*-===//
//
// A target-independent description of a linalg.generic on buffers. Indexing
// maps and memref layouts are multiplied out, so that each loop just advances
// each pointer by a stride. Then loops that run once are dropped and adjacent
// loops are merged: any elementwise op on dense buffers is a single loop.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_CODEGEN_LOOPNEST_H
#define DTENSOR_LIB_CONVERSION_CODEGEN_LOOPNEST_H

#include "Codegen/Views.h"

namespace mlir::kernel {
class StrategyAttr;
} // namespace mlir::kernel

namespace mlir::linalg {
class GenericOp;
} // namespace mlir::linalg

namespace mlir::dtensor {

struct Loop {
  Size extent = 1;
  /// For each access, how many elements one iteration advances it by.
  SmallVector<Size, 4> strides;
};

/// A point of the iteration space, as an offset in elements for each access.
using Position = Values;

/// The position after `index` iterations of `loop`.
Position advance(CodeBuilder &builder, const Position &position,
                 const Loop &loop, Value index);

/// Emits `loops`, nested, around `body`. `state` is carried as iter_args.
Values emitLoops(CodeBuilder &builder, ArrayRef<Loop> loops,
                 const Position &start, ValueRange state,
                 function_ref<Values(const Position &, ValueRange state)> body);

Size countIterations(ArrayRef<Loop> loops);

/// A value of the body that varies by iteration: an element of an operand, or a
/// loop index.
struct Access {
  /// The block argument, or the result of a linalg.index.
  Value value;
  /// The base address. It is null for a private tensor, and for an index, whose
  /// value is the offset itself.
  Value pointer;

  /// The remaining fields are for outputs. An accumulator is an output that no
  /// carried loop advances, and stays in a register. Any other output is loaded
  /// and stored in every iteration.
  bool isAccumulator = false;
  /// If not null, the output starts from this value instead of from
  /// memory.
  Value initial;
  /// The associative op that alone updates an accumulator, if there is one.
  Operation *combiner = nullptr;
};

/// Returns the loops of `op`, with their extents but no strides yet.
SmallVector<Loop> getLoops(linalg::GenericOp op, const HostValues &values);

/// Appends to each of `loops` its stride for `operand` of a generic, which
/// `map` indexes. Fails with a message if that is not linear.
FailureOr<Access> addAccess(MutableArrayRef<Loop> loops, OpOperand &operand,
                            AffineMap map, const HostValues &values,
                            CodeBuilder &host);
/// The same for `index`, which is the index of loop number `position`.
Access addIndexAccess(MutableArrayRef<Loop> loops, Value index,
                      size_t position);

/// Merges adjacent loops wherever, for every access, the outer stride is the
/// inner stride times the inner extent.
void mergeNeighbours(SmallVectorImpl<Loop> &loops);

/// Sorts `loops` by decreasing stride of the first access, and merges them.
void sortAndMerge(SmallVectorImpl<Loop> &loops);

struct LoopNest {
  /// Fails with a message if code cannot be generated for `op`.
  static FailureOr<LoopNest> get(linalg::GenericOp op, const HostValues &values,
                                 CodeBuilder &host);

  /// Takes `threads` and `lanes` from `strategy`, which may be null.
  void follow(kernel::StrategyAttr strategy);

  bool isEmpty() const;
  ArrayRef<Access> getOutputs() const {
    return ArrayRef(accesses).take_front(numOutputs);
  }

  /// Loops whose iterations write different elements, outermost first.
  SmallVector<Loop, 4> parallel;
  /// The other loops, such as reductions, which carry a dependence. They keep
  /// their original order, and run inside the parallel ones.
  SmallVector<Loop, 2> carried;
  /// Whether the carried loops may run in any order.
  bool isReassociable = true;

  /// The outputs, then the inputs that are used, then the indices.
  SmallVector<Access, 4> accesses;
  size_t numOutputs = 0;
  Block *body = nullptr;
  /// For a GPU, the most threads in a block and lanes in a vector, or 0.
  int64_t threads = 0, lanes = 0;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_CODEGEN_LOOPNEST_H
