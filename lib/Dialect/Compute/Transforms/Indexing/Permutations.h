//===- Permutations.h - Matching and building permutations ------*- C++ -*-===//
//
// What the passes that rewrite sorts and scatters share.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_INDEXING_PERMUTATIONS_H
#define DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_INDEXING_PERMUTATIONS_H

#include "IndexAnalysis.h"
#include "dtensor/Dialect/Compute/IR/Compute.h"

namespace mlir::dtensor {

/// Whether `op` keeps all elements of each row.
bool isSort(compute::TopKOp op, Shapes &shapes);

/// Whether `op` inverts the permutations that its indices are. It does if it is
/// `unique`, and writes each update's position to a row of the same length.
bool isInversion(compute::ScatterOp op, Shapes &shapes,
                 IndexAnalysis &analysis);

/// Whether `op` has one result, and indexes its tensors only by loops and 0.
bool hasSimpleMaps(linalg::GenericOp op);

/// Whether `tensor` is filled with +0.0.
bool isFloatZeros(Value tensor);

/// Whether the body of `op` reads the index of `loop`.
bool readsIndex(linalg::GenericOp op, unsigned loop);

/// Builds the inverse of each row of `permutation` along `dim`.
Value buildInverse(ImplicitLocOpBuilder &b, Value permutation, unsigned dim,
                   Shapes &shapes);

/// Builds a generic that writes or accumulates into `init`. `dims` has the
/// loops that index each of `inputs` and then `init`; all loops that `init`
/// lacks are reductions. `body` gets one element of each.
Value buildGeneric(ImplicitLocOpBuilder &b, ValueRange inputs, Value init,
                   ArrayRef<SmallVector<unsigned>> dims,
                   function_ref<Value(ValueRange)> body);

/// Builds a tensor of zeros.
Value buildZeros(ImplicitLocOpBuilder &b, ArrayRef<OpFoldResult> shape,
                 Type element);

/// Erases each of `ops` that is unused, and the ops that only those used.
void eraseIfUnused(ArrayRef<Operation *> ops);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_INDEXING_PERMUTATIONS_H
