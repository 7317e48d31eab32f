//===- PostponeReductions.h - Reducing later, and less ----------*- C++ -*-===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_POSTPONEREDUCTIONS_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_POSTPONEREDUCTIONS_H

#include "Moves.h"

namespace mlir::dtensor {

/// Reductions that flow through linear ops into one value form a tree. This
/// finds the cheapest places to cut it, from the leaves up, and then rewrites
/// from the roots down.
void postponeReductions(Block &body, MovePlanner &planner, Shapes &shapes);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_POSTPONEREDUCTIONS_H
