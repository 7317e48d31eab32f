//===- WidenSums.h - Rounding a sum of reductions once ----------*- C++ -*-===//
//
// When terms may not be rounded before they are sent (see ReduceType.h), a
// matmul is reduced in f32 and then rounded. A reduction cannot be postponed
// past that rounding, so a sum of five such matmuls would take five
// all-reduces. This moves the rounding after the sum, which only makes the
// result more exact, and lets PostponeReductions.h merge the reductions:
//
//      round(all_reduce(a)) + round(all_reduce(b))
//   -> round(all_reduce(a) + all_reduce(b))
//
// That holds for bf16. Rounding to f16 may give an infinity, which the model
// must see, so it moves only past ops that copy elements, such as a slice.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_OPTIMIZE_WIDENSUMS_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_OPTIMIZE_WIDENSUMS_H

#include "dtensor/Analysis/Shapes.h"

namespace mlir::dtensor {

/// Keeps the results of reductions in their wide type through linear ops, if
/// those lead to a tensor that is smaller than the reduced tensors together.
void widenSums(Block &body, Shapes &shapes);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_OPTIMIZE_WIDENSUMS_H
