//===- SplitReductions.h - A reduction for each reader of experts' rows -*- C++
//-*-===//
//
// Sharded experts give a partial sum with a row for each expert that a token
// visits. Their weighted sum has a row for each token, and PostponeReductions.h
// reduces that instead, but only if nothing else reads the reduced rows. In
// training, the gradient of the router's weights does. It is linear in the rows
// too, so this gives each reader a reduction of its own, to be postponed:
//
//   y = all_reduce(rows)
//   out = sum(weights * y)     ->    out = sum(weights * all_reduce(rows))
//   dweights = dot(dout, y)          dweights = dot(dout, all_reduce(rows))
//
// The forward then saves each rank's own term of the rows.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_OPTIMIZE_SPLITREDUCTIONS_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_OPTIMIZE_SPLITREDUCTIONS_H

#include "dtensor/Analysis/Shapes.h"

namespace mlir::dtensor {

/// Splits the reductions of grouped matmuls' rows in the joint `function`, if
/// the readers lead to fewer bytes in all.
LogicalResult splitReductions(func::FuncOp function, Shapes &shapes);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_OPTIMIZE_SPLITREDUCTIONS_H
