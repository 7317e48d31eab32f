//===- SkinnyShape.h - What the host knows of a skinny kernel ---*- C++ -*-===//
//
// A SkinnyPlan together with the sizes and strides of its tensors. From those
// follow the grid, the variants and the entry in the launch log.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_SKINNY_SKINNYSHAPE_H
#define DTENSOR_LIB_CONVERSION_GPU_SKINNY_SKINNYSHAPE_H

#include "GPU/Skinny/StoreBuilder.h"
#include "GPU/Variants.h"

namespace mlir::dtensor {

class SkinnyShape {
public:
  SkinnyShape(const SkinnyPlan &plan, const HostValues &values,
              CodeBuilder &host);

  SmallVector<Size> getSizes(const SkinnyPlan::Store &store) const {
    return dtensor::getSizes(store, values);
  }
  /// The extents of the loops of the generic that makes `result`.
  SmallVector<Size> getExtents(Value result) const;
  Axis getColumns(const SkinnyPlan::Part &part) const;
  /// The columns that one tile of `part` has.
  static int64_t getTileWidth(const SkinnyPlan::Part &part) {
    return 2 * tileSlots / std::ssize(part.reads);
  }
  const View &getWeights(const SkinnyPlan::Read &read) const;
  /// The indices into the weights of `read`. Their space is the part's columns,
  /// then the dimensions of the depth, and then the group.
  SmallVector<AffineExpr> getWeightIndices(const SkinnyPlan::Read &read) const;

  /// `body` is that of the dispatch, and null for a bare grouped matmul.
  Launch describe(Block *body) const;

  const SkinnyPlan &plan;
  const HostValues &values;
  Type element;
  /// In the space of the activations.
  Axis tokens, depth;
  /// For each part, the number of the tile after its last.
  Values tileEnds;
  /// The counters of the blocks that have arrived, if any tensor is staged.
  Value arrivals;
  /// The number of groups, and the most of them that can have rows. Both are 1
  /// if the matmuls are not grouped.
  Size groups = 1, usedGroups = 1;
  KernelVariants variants;
  /// How the fast variant loads its weights.
  WeightRows::Access access = WeightRows::Access::Elements;

private:
  void chooseVariants(CodeBuilder &host);
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_SKINNY_SKINNYSHAPE_H
