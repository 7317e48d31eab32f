//===- Wildcards.h - Merging entries that are alike -------------*- C++ -*-===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_WILDCARDS_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_WILDCARDS_H

#include "Plan/ModuleTree.h"
#include "dtensor/Dialect/DTensor/Transforms/Plan/PlanFile.h"

namespace mlir::dtensor {

/// Replaces the numbers in the keys of `entries` by `*`, or their last digits
/// by ranges, wherever all that the new key matches has the same entry. Each
/// key must match one module or parameter of `modules`.
std::vector<PlanFileEntry> addWildcards(ArrayRef<PlanFileEntry> entries,
                                        const ModuleTree &modules);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_WILDCARDS_H
