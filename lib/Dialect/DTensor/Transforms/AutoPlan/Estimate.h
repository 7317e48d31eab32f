//===- Estimate.h - What a plan would cost ----------------------*- C++ -*-===//
//
// Compiles an excerpt with a plan as far as its layouts, by the compiler's own
// passes, and adds up the prices of what they give.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_ESTIMATE_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_ESTIMATE_H

#include "AutoPlan/Draft.h"
#include "AutoPlan/Prices.h"

namespace mlir::dtensor {

/// Adds the dialects that the functions below may make ops of.
void getEstimateDialects(DialectRegistry &registry);

/// Inserts the boundaries of `copy`, a copy of the excerpt's module, and
/// normalizes it. The results that the step does not read are erased, after a
/// call of `inspect`.
LogicalResult flatten(ModuleOp copy, const Excerpt &excerpt,
                      function_ref<void(func::FuncOp)> inspect = {});

/// Estimates the excerpt with the plan that it has, and reports any errors.
FailureOr<StepCost> estimate(const Excerpt &excerpt);

/// Estimates drafts, each of which adds to the excerpt's plan.
class DraftEstimator {
public:
  explicit DraftEstimator(const PlanSpace &space);

  /// Returns nothing if `draft` would cause an error or a warning, or change
  /// what the model's caller passes or gets.
  std::optional<StepCost> estimate(const Draft &draft);

  /// The number of ops that have been compiled. The search stops by this and
  /// not by the clock, so that every rank gets the same plan.
  size_t effort = 0;

private:
  struct Outcome {
    StepCost cost;
    unsigned numWarnings = 0, numShardedInputs = 0;
  };

  std::optional<Outcome> compile(const Draft &draft);

  const PlanSpace &space;
  Outcome given;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_ESTIMATE_H
