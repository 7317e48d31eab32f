//===- Results.h - Reading and checking the ranks' results ------*- C++ -*-===//
//
// Pending reductions are completed here, not by the runtime under test.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TOOLS_DTENSOR_RUN_RESULTS_H
#define DTENSOR_TOOLS_DTENSOR_RUN_RESULTS_H

#include "Launch.h"

namespace mlir::dtensor {

/// Prints the first few elements of the tensor that `pieces` make up.
void printElements(llvm::raw_ostream &os, const TensorSpec &spec,
                   MeshShape mesh, const Pieces &pieces);

/// The whole tensor that `pieces` make up.
llvm::Expected<Tensor> assemble(const TensorSpec &spec, MeshShape mesh,
                                const Pieces &pieces);

struct CheckOptions {
  /// A float may be off by this much of its own size plus the tensor's root
  /// mean square. Integers and booleans must be equal.
  double tolerance;
  /// Whether NaN equals NaN. If not, a result full of them cannot pass.
  bool allowNaN;
};

/// Compares every rank's piece with its part of `expected`, and replicas with
/// each other, bit for bit. Gives the largest absolute error.
llvm::Expected<double> check(const TensorSpec &spec, MeshShape mesh,
                             const Pieces &pieces, const Tensor &expected,
                             const CheckOptions &options);

} // namespace mlir::dtensor

#endif // DTENSOR_TOOLS_DTENSOR_RUN_RESULTS_H
