//===- SkinnyTile.h - 16 rows of weights times a few tokens -----*- C++ -*-===//
//
// The core of a matmul for decoding, whose time is that of reading its weights.
// A block multiplies 16 rows of weights by the activations of up to 16 tokens,
// on tensor cores. Its warps split the *depth*, which is the contracted
// dimension, and their sums are added in a fixed order.
//
// The 16 rows are 8 *slots*, each with a low and a high row. A caller picks any
// two rows whose results it needs together, such as a gate's and an up
// projection's. Four lanes of each warp share a slot, and each takes a *chunk*
// of 8 consecutive terms. That is not the order in which `mma` numbers the
// terms, but both operands are permuted alike, and a chunk is one 16-byte load.
//
//   builder.forEachThreadGroup(SkinnyTile::getGroups(depth), tiles, 1,
//                              [&](const GroupLane &lane) {
//     SkinnyTile tile(builder, lane.index, element, depth, tokens);
//     tile.loadFirstWeights(rows of tile.getSlot());
//     tile.multiply(the chunk of tile.getToken(group));
//     tile.forEachSum(...tile.getSum(token, slot, isHigh)...);
//   });
//
// A variant with 8 lanes requires a depth that is a multiple of 8. All variants
// give the same bits.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_SKINNY_SKINNYTILE_H
#define DTENSOR_LIB_CONVERSION_GPU_SKINNY_SKINNYTILE_H

#include "GPU/DeviceBuilder.h"

namespace mlir::dtensor {

inline constexpr int64_t tileSlots = 8, chunkLength = 8;
inline constexpr int64_t lanesPerSlot = warpSize / tileSlots;

/// The two rows of weights in a thread's slot. Both must exist, so a tile at
/// the end of a matrix repeats a row.
struct WeightRows {
  enum class Access : uint8_t {
    /// Any strides and addresses.
    Elements,
    /// Each chunk is contiguous and aligned to 16 bytes, as in [out, in].
    Chunks,
    /// Each element of the low row is aligned to 4 bytes, and that of the high
    /// row follows it, as in [in, out].
    Pairs,
  };

  /// The addresses of the rows' first elements.
  Value low, high;
  /// The loops over the depth, each with the strides of the two rows.
  SmallVector<Loop> depth;
  Access access = Access::Elements;
  /// Whether no op of the program writes the weights.
  bool areConstant = false;
};

/// The terms that a thread takes at once.
struct Chunk {
  /// The index of each term. Past the end of the depth, valid indices repeat.
  Values indices;
  /// Which terms exist: an i1 for all, or a vector of them.
  Value mask;
};

class SkinnyTile {
public:
  using Activations = function_ref<Value(int64_t group, const Chunk &)>;

  /// The block for a tile.
  static ThreadGroups getGroups(const Size &depth);
  /// Tokens go through the tensor cores in groups of 8. A dynamic count must be
  /// at most 16.
  static int64_t countGroups(const Size &tokens);

  /// `element` is bf16 or f16. `thread` is the index in the block.
  SkinnyTile(DeviceBuilder &builder, Value thread, Type element,
             const Size &depth, const Size &tokens);

  Value getSlot() const { return slot; }
  Value getWarp() const { return warp; }
  /// The token of `group` whose activations this thread provides. Surplus
  /// threads repeat the last token, so there must be one.
  Value getToken(int64_t group);

  /// Chooses the weights and starts to load them, so that they are on their way
  /// while the caller waits for its inputs and prepares the activations.
  void loadFirstWeights(const WeightRows &weights);
  /// All threads of the block must call this. `activations` returns a
  /// vector of 8 f32, which are already rounded to `element`.
  void multiply(Activations activations);
  /// Runs `body` once in the block for each token and each of `columns`.
  /// After `multiply`, it may call `getSum`. All threads must call this.
  void forEachSum(int64_t columns,
                  function_ref<void(Value token, Value column)> body);
  /// The f32 result for `token` and one row. `isHigh` is 0 or 1.
  Value getSum(Value token, Value ofSlot, Value isHigh);

  /// Visits the chunks that this thread takes of a row of `length` terms, which
  /// need not be the depth. The four lanes of a slot, in all warps, cover it.
  Values forEachChunk(const Size &length, ValueRange state,
                      function_ref<Values(const Chunk &, ValueRange)> body);

private:
  using ChunkBody = function_ref<Values(int64_t, const Chunk &, ValueRange)>;

  Values forEachRound(const Size &length, ValueRange state,
                      function_ref<Values(Value begin, ValueRange)> body);
  Values forEachStep(const Size &length, Value begin, bool unrolls,
                     ValueRange state, ChunkBody body);
  Values loadChunk(const Chunk &chunk);
  Values loadRound(Value begin);
  Values accumulate(const Chunk &chunk, ValueRange weights, Value activations,
                    ValueRange sums);
  void multiplyGroups(int64_t groups, Activations activations);
  Value getSumAddress(Value ofWarp, Value token, Value row);
  bool loadsAhead() const {
    return rows.access != WeightRows::Access::Elements;
  }

  DeviceBuilder &builder;
  Type element;
  Size depth, tokens;
  int64_t warps;
  Value thread, warp, slot, quarter;
  WeightRows rows;
  Values firstWeights;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_SKINNY_SKINNYTILE_H
