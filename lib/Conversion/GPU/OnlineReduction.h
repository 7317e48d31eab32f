//===- OnlineReduction.h - Reductions that need the row's maximum -*- C++ -*-=//
//
// The sum of a softmax and the index of an arg-max depend on the maximum of
// their row, so each would need a pass over memory of its own. But a thread can
// reduce against the largest value that it has seen so far, and correct its
// total whenever that changes:
//
//   sum(exp(v - new))          = sum(exp(v - old)) * exp(old - new)
//   min(v == new ? index : n)  = old == new ? min(v == old ? index : n) : n
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_ONLINEREDUCTION_H
#define DTENSOR_LIB_CONVERSION_GPU_ONLINEREDUCTION_H

#include "Codegen/BodyTranslator.h"
#include "Codegen/RowNest.h"

namespace mlir::dtensor {

struct OnlineReduction {
  /// What a thread whose extremum is `own` reduces against.
  Value getReference(CodeBuilder &builder, Value own) const;
  /// Corrects `total`, which was taken over at least one term while the
  /// extremum was `own`, to a total against `target`. A sum may be an f64.
  Value rebase(CodeBuilder &builder, KernelContext &context, Value total,
               Value own, Value target) const;

  const RowNest::Sweep *first, *second;
  /// The access of the scalar that the second sweep reduces against.
  size_t reference;
  /// The term of an element that is not the extremum, or null for a sum.
  Value otherwise;
};

/// Finds the pairs of sweeps in which the first takes an extremum, and the
/// second only reduces against it in one of those two ways.
SmallVector<OnlineReduction> findOnlineReductions(const RowNest &rows);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_ONLINEREDUCTION_H
