//===- CostModels.h - The cost model in force at an op ----------*- C++ -*-===//

#ifndef DTENSOR_ANALYSIS_COSTMODELS_H
#define DTENSOR_ANALYSIS_COSTMODELS_H

#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/DTensor/IR/DTensor.h"
#include "dtensor/Sharding/CostModel.h"

namespace mlir::dtensor {

/// The `dtensor.cost_model` on `function` or on the nearest op around it, or
/// null.
CostModelAttr findCostModel(Operation *function);

/// The target's defaults for the mesh of `function`, overridden by the
/// attribute that `findCostModel` finds. The target is a GPU if `isForGpu`, or
/// if --dtensor-set-costs has said so. Emits an error if the attribute does not
/// have one entry for each mesh axis.
FailureOr<CostModel> getCostModel(Operation *function, bool isForGpu = false);

/// The kind of step as which the cost model prices `start`.
StepKind getStepKind(collective::StartOpInterface start);

} // namespace mlir::dtensor

#endif // DTENSOR_ANALYSIS_COSTMODELS_H
