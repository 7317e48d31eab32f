//===- Recomputation.h - What a backward recomputes -------------*- C++ -*-===//
//
// Chooses the forward ops that the backward runs again so that fewer tensors
// are saved. For example, a backward that reads `silu(g) * u`, `silu(g)`, `g`
// and `u` needs only the last two saved. Recomputing the first two costs about
// as much as writing them to memory and reading them back.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTODIFF_RECOMPUTATION_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTODIFF_RECOMPUTATION_H

#include "dtensor/Analysis/Shapes.h"

namespace mlir::dtensor {

/// Marks an op of the backward whose first operand the forward computes and
/// saves, although no output depends on it.
inline constexpr StringLiteral savesInputAttrName = "saves_input";

/// Whether the backward always runs the forward's `op` again, so that its
/// operands are saved and not its results. That is so if the op is free, as a
/// view is, or if its result is larger than its operand, as an all-gather's is.
bool isAlwaysRepeated(Operation *op);

/// Models transpose attention's output for the matmul after it, whose backward
/// needs it so. This makes attention's backward read it from that transpose
/// too. One tensor is then saved, and attention can write it in that order.
void readOutputsTransposed(func::FuncOp joint);

/// Chooses further cheap, pointwise ops of `joint` to run again, so that fewer
/// bytes are saved. `given` and `run` describe the backward before this choice:
/// the values that it takes, and the ops that it runs.
DenseSet<Operation *> chooseRecomputed(func::FuncOp joint, Shapes &shapes,
                                       const SetVector<Value> &given,
                                       const DenseSet<Operation *> &run);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTODIFF_RECOMPUTATION_H
