//===- Chunking.h - Running ops on chunks of their tensors ------*- C++ -*-===//
//
// Describes how a tensor is divided into chunks, follows that division through
// ops, and builds the ops that work on one chunk. Chunk.cpp makes pipelines
// from these.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_COLLECTIVE_TRANSFORMS_CHUNKING_H
#define DTENSOR_LIB_DIALECT_COLLECTIVE_TRANSFORMS_CHUNKING_H

#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::collective {

/// A division of a tensor into `count` chunks along `dim`. The dimension is
/// viewed as [outer, blocks, unit], and each chunk takes some of the blocks of
/// every one of the `outer` slabs. With an `outer` of 2 and a `count` of 2, the
/// chunks of 8 rows are 0 1 4 5 and 2 3 6 7. Those are the rows that arrive
/// when two ranks all-gather first one half of their shards and then the other.
struct Chunking {
  /// Returns nothing if `dim` cannot be divided so. The chunks may be unequal
  /// only if there is one slab, and never in the last dimension, where they
  /// would be misaligned.
  static std::optional<Chunking> get(ShapedType type, unsigned dim,
                                     int64_t outer, int64_t count);

  unsigned dim;
  int64_t outer;
  /// It may be dynamic. The last chunk takes the blocks that are left over.
  int64_t blocks;
  int64_t unit;
  int64_t count;
  /// If not null, the tensor has only this many indices, and the chunks also
  /// cover the padding after them.
  OpFoldResult unpadded = nullptr;
};

/// Given the chunking of the operand `use`, returns the chunking of its op's
/// result, if each chunk of the operand gives one chunk of the result. A future
/// has the chunking of its value.
std::optional<Chunking> followChunking(OpOperand &use, Chunking chunking);

/// Whether `op` is a linalg op that can be run on chunks: it is pure, has one
/// result whose sizes follow from its inputs, and ignores its loop indices.
bool canChunkLoops(Operation *op);

/// The chunking of a linalg op's `operand` when its result has `chunking`.
/// Returns nothing if every chunk needs the whole operand.
std::optional<Chunking> getOperandChunking(OpOperand &operand,
                                           Chunking chunking);

/// Builds one chunk of tensors whose chunkings all have the same blocks.
class ChunkBuilder {
public:
  ChunkBuilder(ImplicitLocOpBuilder &b, OpFoldResult blocks, int64_t index,
               int64_t count);

  /// Clones `op` to compute this chunk of its result, and returns that. Its
  /// operands are sliced, unless they have been computed as chunks.
  Value clone(Operation *op, Chunking chunking);

  /// Writes `chunk` into its place in `joined`, which is null at first. Fusion
  /// makes the op that computes the chunk write it there.
  Value insert(Value chunk, Value joined, Chunking chunking);
  /// Once all chunks are inserted, views `joined` as the whole tensor.
  Value finish(Value joined, Chunking chunking);

private:
  OpFoldResult multiply(OpFoldResult value, int64_t factor);
  OpFoldResult getExtent(Chunking chunking) {
    return multiply(size, chunking.outer * chunking.unit);
  }
  SmallVector<OpFoldResult> getSizes(Value tensor);
  Value splitSlabs(Value tensor, OpFoldResult numBlocks, Chunking chunking);
  Value mergeSlabs(Value slabs, Chunking chunking);
  SmallVector<Range> getSlice(Value slabs, Chunking chunking);
  Value take(Value whole, Chunking chunking);
  Value buildDestination(Operation *op, ValueRange inputs, Chunking chunking);

  ImplicitLocOpBuilder &b;
  /// The number of blocks in a slab, and this chunk's range of them.
  OpFoldResult blocks, offset, size;
  IRMapping chunks;
};

} // namespace mlir::collective

#endif // DTENSOR_LIB_DIALECT_COLLECTIVE_TRANSFORMS_CHUNKING_H
