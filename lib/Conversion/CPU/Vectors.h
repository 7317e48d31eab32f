//===- Vectors.h - Loops that are spread over lanes -------------*- C++ -*-===//

#ifndef DTENSOR_LIB_CONVERSION_CPU_VECTORS_H
#define DTENSOR_LIB_CONVERSION_CPU_VECTORS_H

#include "Program/NestBuilder.h"

namespace mlir::dtensor {

/// How many lanes `loop` gets if a register has `nativeLanes`, and `body` runs
/// in it, which `reduces` over this loop or another.
int64_t countLanes(const Loop &loop, Block &body, bool reduces,
                   int64_t nativeLanes);

/// Runs `body` on each whole vector of the loop of `lanes`, then on the rest.
/// The state is of vectors, whose lanes beyond the loop's end stay as they are.
Values sweepVectors(
    CodeBuilder &builder, Lanes lanes, const Position &start, ValueRange state,
    function_ref<Values(const Position &, const Lanes &, ValueRange)> body);

/// Combines the lanes of each vector in `state`, as a tree.
Values combineLanes(
    CodeBuilder &builder, Values state, int64_t lanes,
    function_ref<Values(ValueRange, ValueRange, int64_t lanes)> combine);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_CPU_VECTORS_H
