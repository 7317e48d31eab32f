//===- PostponeReductions.h - Reducing later, and less ----------*- C++ -*-===//
//
// Moves all-reduces and reduce-scatters past linear ops, where that merges
// several of them or makes the tensor smaller:
//
//   all_reduce(a) + all_reduce(b)   ->   all_reduce(a + b)
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_OPTIMIZE_POSTPONEREDUCTIONS_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_OPTIMIZE_POSTPONEREDUCTIONS_H

#include "Rules/Resharding.h"

namespace mlir::dtensor {

/// Marks a reduction that may be postponed past any factor, because it only
/// feeds a gradient. Where that would be infinite, it may then be NaN.
inline constexpr StringLiteral forGradientAttrName = "for_gradient";

/// The reductions whose results flow through linear ops into one value form a
/// tree. A forward walk finds the cheapest places in each tree to reduce, and a
/// backward walk rewrites the ops above those places to run on partial values.
void postponeReductions(Block &body, ReshardPlanner &planner, Shapes &shapes);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_OPTIMIZE_POSTPONEREDUCTIONS_H
