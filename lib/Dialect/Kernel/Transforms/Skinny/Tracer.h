//===- Tracer.h - Following an element back to its sources ------*- C++ -*-===//
//
// Finds the elements of a SkinnyPlan: how an element of a tensor follows from
// loads and from the matmuls' sums, through a dispatch's generics and views.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_SKINNY_TRACER_H
#define DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_SKINNY_TRACER_H

#include "ViewIndices.h"
#include "dtensor/Dialect/Kernel/Transforms/SkinnyPlan.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::dtensor {

bool anyDependsOn(ArrayRef<AffineExpr> indices, unsigned dim);

/// Traces elements as functions of the points of one box.
class Tracer {
public:
  using Element = SkinnyPlan::Element;

  Tracer(SkinnyPlan &plan, const DenseSet<Operation *> &members,
         ArrayRef<int64_t> sizes)
      : plan(plan), members(members), sizes(sizes) {}

  /// The indices of the box's points, if it starts at `offsets`.
  Indices getIndices(MLIRContext *context, ArrayRef<int64_t> offsets = {});
  /// Follows views and insertions, to a generic's result or a tensor from
  /// outside. Returns null if it cannot.
  Value lookThrough(Value tensor, Indices &indices);
  /// Returns null if `blocked` is set.
  const Element *trace(Value tensor, Indices indices);

  /// The op at which tracing failed.
  Operation *blocked = nullptr;
  /// If set, tracing may succeed on the two halves of the box.
  std::optional<Cut> cut;
  SkinnyPlan::Sources sources;
  /// The traced elements that reductions of the prologue compute.
  SmallVector<const Element *, 0> reduced;

private:
  Element *add(Element::Kind kind, Value tensor, const Indices &indices,
               size_t number = 0);
  const Element *gather(tensor::ExtractOp extract, const Indices &loops);
  Element *compute(OpResult result, const Indices &loops);
  /// Returns the kind and the number for elements of `result`.
  std::optional<std::pair<Element::Kind, size_t>> addReduction(OpResult result);

  SkinnyPlan &plan;
  const DenseSet<Operation *> &members;
  ArrayRef<int64_t> sizes;
  DenseMap<std::pair<Value, AffineMap>, const Element *> known;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_SKINNY_TRACER_H
