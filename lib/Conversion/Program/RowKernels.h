//===- RowKernels.h - Code for top_k, scan and scatter ----------*- C++ -*-===//
//
// Each of these ops works on its rows, the lines along its `dim`, one by one.
// The code for a row is scalar and the same for both targets.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_PROGRAM_ROWKERNELS_H
#define DTENSOR_LIB_CONVERSION_PROGRAM_ROWKERNELS_H

#include "Program/BodyTranslator.h"
#include "Program/LoopNest.h"

namespace mlir::dtensor {

/// The loops over the rows of `op`, with a stride for each of its operands.
SmallVector<Loop> getRowLoops(Operation *op, const HostValues &values);

/// Emits the code for the row at `position`.
void emitRow(CodeBuilder &builder, KernelContext &context, Operation *op,
             const Position &position);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_PROGRAM_ROWKERNELS_H
