//===- Vectors.h - Loops that are spread over lanes -------------*- C++ -*-===//

#ifndef DTENSOR_LIB_CONVERSION_CPU_VECTORS_H
#define DTENSOR_LIB_CONVERSION_CPU_VECTORS_H

#include "Codegen/NestBuilder.h"

namespace mlir::dtensor {

/// Chooses the vector length for `loop`, given that a register has
/// `nativeLanes`. `reduces` says whether `body` accumulates, over this loop or
/// another.
int64_t countLanes(const Loop &loop, Block &body, bool reduces,
                   int64_t nativeLanes);

/// Runs `body` on each whole vector of `lanes.loop`, and then on the masked
/// tail.
Values emitVectorLoop(
    CodeBuilder &builder, Lanes lanes, const Position &start, ValueRange state,
    function_ref<Values(const Position &, const Lanes &, ValueRange)> body);

/// Reduces over `outer` and, inside those, over `lanes.loop`. `body` updates
/// the accumulators, which start as the identities of `combiners` and are
/// returned with a partial result in each lane.
Values emitVectorReduction(
    CodeBuilder &builder, ArrayRef<Loop> outer, const Lanes &lanes,
    const Position &start, ArrayRef<Operation *> combiners,
    function_ref<Values(const Position &, const Lanes &, ValueRange)> body);

/// Combines the lanes of each vector in `state`, as a tree.
Values combineLanes(
    CodeBuilder &builder, Values state, int64_t lanes,
    function_ref<Values(ValueRange, ValueRange, int64_t lanes)> combine);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_CPU_VECTORS_H
