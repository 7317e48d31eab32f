//===- FusedMatmul.h - A matmul and its epilogue as one call ----*- C++ -*-===//

#ifndef DTENSOR_LIB_CONVERSION_OUTLINE_FUSEDMATMUL_H
#define DTENSOR_LIB_CONVERSION_OUTLINE_FUSEDMATMUL_H

#include "Outline/Matmul.h"
#include "dtensor/Dialect/Kernel/Transforms/Epilogue.h"

namespace mlir::dtensor {

struct FusedMatmul {
  /// Matches `sweeps` that are a matmul, whose sums are private and start from
  /// zero, and its epilogue. Fails if no library takes their strides.
  static std::optional<FusedMatmul> match(ArrayRef<linalg::GenericOp> sweeps,
                                          const HostValues &values,
                                          CodeBuilder &host);

  /// The matmul, whose output is the buffer that the epilogue writes.
  Matmul matmul;
  /// Null, or the address of a vector with an element for each result column.
  Value bias;
  Activation activation = Activation::None;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_OUTLINE_FUSEDMATMUL_H
