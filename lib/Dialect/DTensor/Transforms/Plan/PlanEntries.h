//===- PlanEntries.h - From a plan file to boundaries -----------*- C++ -*-===//
//
// Matches the entries of a plan file against a graph's modules, and turns them
// into `dtensor.boundary` ops.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_PLAN_PLANENTRIES_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_PLAN_PLANENTRIES_H

#include "Plan/ModuleTree.h"
#include "Plan/PlanIndex.h"
#include "dtensor/Dialect/DTensor/Transforms/Plan/PlanFile.h"

namespace mlir::dtensor {

/// Appends one boundary for `entry` if it means the same for all the modules
/// that it matches, and otherwise one for each.
LogicalResult addEntry(PlanOp plan, const PlanFileEntry &entry,
                       const ModuleTree &modules);

/// Returns the record that the style `name` stands for on the module at `path`.
llvm::Expected<BoundaryRecord> expandStyle(StringRef name, StringRef path,
                                           const ModuleTree &modules);

/// Returns the pattern that matches `path` and nothing else.
std::string escapePath(StringRef path);

/// The names of the inputs or of the outputs of `call`.
SmallVector<std::string> getLeafNames(CallOp call, Side side);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_PLAN_PLANENTRIES_H
