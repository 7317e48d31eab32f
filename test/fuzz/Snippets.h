//===- Snippets.h - Ops to put into a graph ---------------------*- C++ -*-===//

#ifndef DTENSOR_TEST_FUZZ_SNIPPETS_H
#define DTENSOR_TEST_FUZZ_SNIPPETS_H

#include "Random.h"
#include "dtensor/Dialect/DTensor/IR/DTensor.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace fuzz {

/// The text of a `#dtensor.layout` on `mesh`.
std::string makeLayout(mlir::dtensor::MeshAttr mesh, Random &random);

/// A few ops for `function`, of ours or of upstream's, which may be invalid.
/// They take %x, of `type`, and %z, the index 0. The last one defines %y.
std::string makeSnippet(mlir::func::FuncOp function,
                        mlir::RankedTensorType type,
                        mlir::dtensor::MeshAttr mesh, Random &random);

} // namespace fuzz

#endif // DTENSOR_TEST_FUZZ_SNIPPETS_H
