//===- ElementBuilder.h - The code for a plan's elements --------*- C++ -*-===//
//
// Computes the elements of a SkinnyPlan at one point of their space, or at the
// 8 points of a chunk.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_SKINNY_ELEMENTBUILDER_H
#define DTENSOR_LIB_CONVERSION_GPU_SKINNY_ELEMENTBUILDER_H

#include "GPU/Skinny/SkinnyTile.h"
#include "dtensor/Dialect/Kernel/Transforms/SkinnyPlan.h"

namespace mlir::dtensor {

/// Some dimensions of a space, which are numbered as one, in row-major order.
struct Axis {
  /// `sizes` has all the dimensions of the space.
  Axis(const Dims &dims, ArrayRef<Size> sizes);
  Size getCount() const;
  /// Sets the coordinates of `point` along this axis to those of `number`.
  Values place(DeviceBuilder &builder, Values point, Value number) const;
  /// The inverse of `place`.
  Value getNumber(CodeBuilder &builder, ValueRange point) const;

  Dims dims;
  SmallVector<Size> extents;
};

/// Builds the values of `indices` at `point`.
Values evaluateIndices(CodeBuilder &builder, ArrayRef<AffineExpr> indices,
                       ValueRange point);
Value getElementAddress(CodeBuilder &builder, const View &view,
                        ValueRange indices);

/// The sizes that must be multiples of `count`, for the elements of `view` at
/// `indices` to lie in aligned groups of `count` along `dim`. Nothing if they
/// never do.
std::optional<SmallVector<Size>>
getMultiplesForVectors(const View &view, ArrayRef<AffineExpr> indices,
                       unsigned dim, int64_t count);

class ElementBuilder {
public:
  using Element = SkinnyPlan::Element;
  /// Builds a sum or a reduced element, given the indices of its loops.
  using Lookup = std::function<Value(const Element &, ValueRange loops)>;

  ElementBuilder(DeviceBuilder &builder, KernelContext &context, Lookup lookup,
                 Values point)
      : builder(builder), context(context), lookup(std::move(lookup)),
        points{std::move(point)} {}

  /// Returns a scalar if the element is the same at all points. In a variant
  /// with 8 lanes, the host must have checked that no gather's table is empty.
  Value build(const Element *element);

  /// Builds the parts of `element` that do not vary along `axis`, so that a
  /// loop over chunks need not.
  void hoist(const Element *element, const Axis &axis);
  /// A builder for the points of `chunk` along `axis`. In a variant with 8
  /// lanes, it loads vectors wherever `getMultiplesForVectors` allows, and the
  /// host must have checked those.
  ElementBuilder atChunk(const Axis &axis, const Chunk &chunk) const;
  /// A builder for the one point `number` along `axis`.
  ElementBuilder atIndex(const Axis &axis, Value number) const;
  /// A builder for another point, which has built nothing yet.
  ElementBuilder atPoint(Values point) const {
    return {builder, context, lookup, std::move(point)};
  }
  const Values &getPoint() const { return points.front(); }

private:
  /// Calls `body` for each point at which `element` may differ.
  Value buildEach(const Element &element,
                  function_ref<Value(ValueRange indices)> body);
  Value load(const Element &element);
  bool loadsVectors(const Element &element) const;
  /// `indices` are the operands of the `tensor.extract`. Returns null if this
  /// variant has no better code for it than BodyTranslator's.
  Value gather(const Element &element, ValueRange indices);
  Value compute(const Element &element);

  DeviceBuilder &builder;
  KernelContext &context;
  Lookup lookup;
  SmallVector<Values, 1> points;
  /// The dimensions in which the points differ.
  Dims varying;
  DenseMap<const Element *, Value> built;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_SKINNY_ELEMENTBUILDER_H
