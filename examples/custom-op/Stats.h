//===- Stats.h - The stats dialect ------------------------------*- C++ -*-===//

#ifndef STATS_H
#define STATS_H

#include "dtensor/Dialect/DTensor/IR/ShardingRule.h"
#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"
#include "mlir/Pass/Pass.h"

#include "StatsDialect.h.inc"

#define GET_OP_CLASSES
#include "StatsOps.h.inc"

namespace stats {

/// Rewrites the dialect's ops into linalg's, which dtensor-compile takes.
std::unique_ptr<mlir::Pass> createLowerPass();

} // namespace stats

#endif // STATS_H
