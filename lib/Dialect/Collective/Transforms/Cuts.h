//===- Cuts.h - Running ops on chunks of their tensors ----------*- C++ -*-===//
//
// All shapes here are static.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_COLLECTIVE_TRANSFORMS_CUTS_H
#define DTENSOR_LIB_DIALECT_COLLECTIVE_TRANSFORMS_CUTS_H

#include "mlir/IR/Builders.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::collective {

/// A tensor as `count` chunks. Each of the `outer` slabs of `dim` is cut
/// evenly: with 2 and 2, the chunks of 8 rows are 0 1 4 5 and 2 3 6 7. That is
/// what the gathers of the halves of two ranks' pieces give.
struct Cut {
  bool fits(Type tensor) const;
  RankedTensorType getChunkType(Type tensor) const;

  unsigned dim;
  int64_t outer;
  int64_t count;
};

/// The cut of the result of `use`'s owner, if each chunk of `use` gives one of
/// it. That of a collective's future is that of its value.
std::optional<Cut> followCut(OpOperand &use, Cut cut);

/// Whether a result of `op` could be cut at all, if it is a structured op.
bool canCutLoops(Operation *op);

/// The cut of a structured op's `operand` when its result has `cut`; nothing if
/// each chunk needs all of it.
std::optional<Cut> getOperandCut(OpOperand &operand, Cut cut);

Value takeChunk(ImplicitLocOpBuilder &b, Value tensor, Cut cut, int64_t index);
Value joinChunks(ImplicitLocOpBuilder &b, ValueRange chunks, Cut cut);

/// Clones `op` to give one chunk of its result, and adds that to `chunks`.
/// Operands that are not in there are cut as needed.
Operation *cloneOnChunk(ImplicitLocOpBuilder &b, Operation *op, Cut cut,
                        int64_t index, IRMapping &chunks);

} // namespace mlir::collective

#endif // DTENSOR_LIB_DIALECT_COLLECTIVE_TRANSFORMS_CUTS_H
