//===- Generics.h - Recognizing and normalizing linalg ops ------*- C++ -*-===//
//
// Predicates for the `linalg.generic` ops that code generation treats
// specially, such as matmuls and fills. Fusion must leave exactly those ops
// intact, so both use these definitions.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_UTILS_GENERICS_H
#define DTENSOR_DIALECT_UTILS_GENERICS_H

#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace mlir::dtensor {

/// Turns named ops into generics, and makes all bodies use scalar operands
/// directly, not through their block arguments.
void normalizeLinalgOps(Operation *root);

/// Whether `op` computes `c += a * b` from its inputs `a` and `b`. Either all
/// three are f32 or all are f64, or the inputs are bf16 or f16 and are extended
/// to an f32 `c`.
bool isMultiplyAdd(linalg::GenericOp op);

/// Whether `op` is a multiply-add with a reduction loop, in which some loop
/// indexes only one input. That excludes a batch of plain dot products.
bool isMatmul(linalg::GenericOp op);

/// Whether `op` is a matmul that is best left to a kernel for matmuls. That
/// excludes the product of a matrix and a vector if other generics read the
/// matrix too, as in a norm's backward. One pass over it can serve them all.
bool needsMatmulKernel(linalg::GenericOp op);

/// If `op` fills its only output with one scalar, returns that scalar, and
/// otherwise null.
Value getFillValue(linalg::GenericOp op);

/// Builds a generic that fills `init` with `scalar`, and returns its result.
Value buildFill(OpBuilder &builder, Value scalar, Value init);

/// The first operand that `loop` indexes by itself, and that dimension of it,
/// whose size is the loop's. The verifier ensures that there is one. Upstream's
/// `mapIterationSpaceDimToOperandDim` skips any map that has a constant 0.
std::pair<Value, unsigned> getIndexedDim(linalg::LinalgOp op, unsigned loop);

/// Whether `op` visits each element of `operand` once.
bool coversOnce(linalg::GenericOp op, OpOperand *operand);

/// Whether `op` visits each element of `operand`, at plain loop indices.
bool writesWhole(linalg::GenericOp op, OpOperand &operand);

/// If `init` of a generic is a fill that is used only for inits, returns it.
linalg::GenericOp getInitFill(OpOperand &init);

/// Like `getInitFill`, if this is the fill's only use, and the generic can
/// start from its value, so that the fill need not run.
linalg::GenericOp getStartingFill(OpOperand &init);

/// The generics of `block`, but for the fills of their inits.
SmallVector<linalg::GenericOp> getSweeps(Block &block);

/// Whether `op` is elementwise, and rounds the result of a matmul to a narrower
/// type, maybe after other elementwise ops such as adding a bias.
bool roundsMatmul(linalg::GenericOp op);

/// How many loops of each kind a matmul has, once those that run once are
/// dropped and those that are adjacent in all its dense operands are merged. A
/// GEMM takes one of each.
struct MatmulLoops {
  /// `maps` index the two inputs and the result.
  MatmulLoops(ArrayRef<AffineMap> maps, ArrayRef<int64_t> extents);

  int batch = 0, left = 0, right = 0, reduced = 0;
};

} // namespace mlir::dtensor

#endif // DTENSOR_DIALECT_UTILS_GENERICS_H
