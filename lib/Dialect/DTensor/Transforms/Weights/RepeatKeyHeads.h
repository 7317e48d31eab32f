//===- RepeatKeyHeads.h - A key head for each rank --------------*- C++ -*-===//
//
// With fewer key heads than ranks, no layout gives a rank just the key head
// that its queries need. But attention gives the same result if each key head
// is there several times, and a layout can split those copies. So the graph is
// rewritten to compute the copies from weights whose rows are repeated:
//
//   k = x @ w^T       2 heads       ->    k = x @ repeat(w)^T        4 heads
//   dw = dk^T @ x                         dw = sum_copies(dk^T @ x)
//
// Each copy serves some of the query heads, so its gradient is one term of the
// head's gradient. The rewrite is valid only if every op between the weights
// and attention treats the heads independently, and the backward's ops are
// linear in those terms.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_WEIGHTS_REPEATKEYHEADS_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_WEIGHTS_REPEATKEYHEADS_H

#include "Weights/WeightGraph.h"

namespace mlir::dtensor {

/// Repeats the key heads of each attention in `function` that has fewer than
/// the ranks that share its weights. It skips one whose keys come from an
/// argument or go to the caller, as a cache's do.
Repeats repeatKeyHeads(func::FuncOp function);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_WEIGHTS_REPEATKEYHEADS_H
