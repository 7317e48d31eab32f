//===- Matmuls.h - Recognizing matmuls in a global graph --------*- C++ -*-===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_RULES_MATMULS_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_RULES_MATMULS_H

#include "dtensor/Dialect/Utils/Generics.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace mlir::dtensor {

/// Whether `op`, which may be null, is a named or a generic matmul.
inline bool multipliesMatrices(Operation *op) {
  auto generic = dyn_cast_or_null<linalg::GenericOp>(op);
  return generic ? isMatmul(generic)
                 : isa_and_present<linalg::ContractionOpInterface>(op);
}

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_RULES_MATMULS_H
