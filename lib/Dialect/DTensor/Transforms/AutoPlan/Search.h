//===- Search.h - Finding the fastest plan that fits ------------*- C++ -*-===//
//
// The search has four steps:
//
// 1. Solve the relaxation. If the answer needs too much memory, put a price on
//    memory, and find the least price at which it fits.
// 2. Estimate the drafts that follow from each answer, and keep the best.
// 3. Try changing one site at a time, unless the draft is as fast as the
//    relaxation.
// 4. Drop the settings that make no difference, and name the usual styles.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_SEARCH_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_SEARCH_H

#include "AutoPlan/Draft.h"
#include "AutoPlan/Prices.h"

namespace mlir::dtensor {

struct FoundPlan {
  Draft draft;
  StepCost cost;
};

/// Returns the fastest draft that needs at most `memoryLimit` bytes. If it
/// finds none, it returns the one that needs the fewest, whatever the limit.
FailureOr<FoundPlan> searchPlans(const PlanSpace &space, double memoryLimit);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_SEARCH_H
