//===- BlockBuilder.h - What the blocks of skinny kernels share -*- C++ -*-===//
//
// A block takes one tile of one of a plan's parts. This class finds the tile's
// weights, multiplies them and runs the epilogue. Its subclasses say which
// tokens the block has, and compute the reductions.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_SKINNY_BLOCKBUILDER_H
#define DTENSOR_LIB_CONVERSION_GPU_SKINNY_BLOCKBUILDER_H

#include "GPU/Skinny/SkinnyShape.h"

namespace mlir::dtensor {

class BlockBuilder {
public:
  virtual ~BlockBuilder() = default;

protected:
  using Element = SkinnyPlan::Element;
  using Part = SkinnyPlan::Part;
  using Store = SkinnyPlan::Store;
  /// Builds the sum of `token` for a low (0) or a high (1) row of the tile.
  using GetSum = function_ref<Value(Value token, Value slot, Value isHigh)>;

  /// `block` is the number of the tile, among those of all parts. The tile
  /// multiplies `tokens` at once.
  BlockBuilder(DeviceBuilder &builder, KernelContext &context,
               const SkinnyShape &shape, Value block, Value thread,
               const Size &tokens)
      : builder(builder), context(context), shape(shape), plan(shape.plan),
        block(block), thread(thread), stores(builder, context),
        tile(builder, thread, shape.element, shape.depth.getCount(), tokens) {}

  /// Builds an element that is the result of a reduction.
  virtual Value getReduced(const Element &element, ValueRange loops) = 0;

  Values getOrigin(size_t numDims) { return Values(numDims, builder.i64(0)); }
  ElementBuilder at(Values point, ElementBuilder::Lookup getSum = {});
  /// A builder for the activations of `token`, at the start of the depth.
  ElementBuilder atToken(Value token);
  Value getFirstColumn(size_t part);
  /// The weights of this block. `group` is null unless there are groups.
  WeightRows selectRows(Value group = {});
  /// Multiplies the tile by the activations. `tokens` has this thread's token
  /// in each of the tile's groups.
  void multiply(ValueRange tokens);

  Value combine(const SkinnyPlan::Reduction &reduction, Value a, Value b,
                int64_t lanes = 1);
  /// Reduces the row that `elements` is at. All threads of a warp must call
  /// this, for the same row.
  Value reduceInWarp(const SkinnyPlan::Reduction &reduction,
                     ElementBuilder elements);

  /// Calls `body` for each part, with code that runs if the tile is in it.
  void forEachPart(function_ref<void(size_t number)> body);
  /// Makes the stores of part `number` for `token`, and for the column at
  /// `offset` in the tile if that exists.
  void runEpilogue(size_t number, Value token, Value offset, GetSum getSum);
  /// Returns true in the last of `blocks` blocks to get here, which then sees
  /// what the others have stored before their last barrier. It leaves the
  /// counter at zero, as it was.
  Value isLastToArrive(Value counter, Value blocks);

  DeviceBuilder &builder;
  KernelContext &context;
  const SkinnyShape &shape;
  const SkinnyPlan &plan;
  Value block, thread;
  StoreBuilder stores;
  SkinnyTile tile;

private:
  WeightRows getRows(size_t part, Value group);
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_SKINNY_BLOCKBUILDER_H
