//===- SkinnyShape.h - What the host knows of a skinny kernel ---*- C++ -*-===//
//
// A SkinnyPlan together with the sizes and strides of its tensors. From those
// follow the grid, the variants and the entry in the launch log.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_SKINNY_SKINNYSHAPE_H
#define DTENSOR_LIB_CONVERSION_GPU_SKINNY_SKINNYSHAPE_H

#include "GPU/Skinny/ElementBuilder.h"
#include "GPU/Variants.h"
#include "Outline/LaunchLog.h"

namespace mlir::dtensor {

class SkinnyShape {
public:
  SkinnyShape(const SkinnyPlan &plan, const HostValues &values,
              CodeBuilder &host);

  /// The sizes of the space of `store`.
  SmallVector<Size> getSizes(const SkinnyPlan::Store &store) const;
  /// The extents of the loops of the generic that makes `result`.
  SmallVector<Size> getExtents(Value result) const;
  Axis getColumns(const SkinnyPlan::Part &part) const;
  /// The columns that one tile of `part` has.
  static int64_t getTileWidth(const SkinnyPlan::Part &part) {
    return 2 * tileSlots / std::ssize(part.reads);
  }
  const View &getWeights(const SkinnyPlan::Read &read) const;
  /// The indices into the weights of `read`. Their space is the part's columns,
  /// and then the dimensions of the depth.
  SmallVector<AffineExpr> getWeightIndices(const SkinnyPlan::Read &read) const;

  Launch describe(Block &body) const;

  const SkinnyPlan &plan;
  const HostValues &values;
  Type element;
  /// In the space of the activations.
  Axis tokens, depth;
  /// For each part, the number of the tile after its last.
  Values tileEnds;
  /// The counters of the blocks that have arrived, if the plan has heads.
  Value arrivals;
  KernelVariants variants;
  /// How the fast variant loads its weights.
  WeightRows::Access access = WeightRows::Access::Elements;

private:
  void chooseVariants(CodeBuilder &host);
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_SKINNY_SKINNYSHAPE_H
