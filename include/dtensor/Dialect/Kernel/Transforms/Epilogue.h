//===- Epilogue.h - What a library can do after a matmul --------*- C++ -*-===//
//
// An epilogue is the elementwise work that cuBLASLt can apply to a matmul's
// result. The pass that groups a matmul with its epilogue and the code that
// calls the library share this definition.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_KERNEL_TRANSFORMS_EPILOGUE_H
#define DTENSOR_DIALECT_KERNEL_TRANSFORMS_EPILOGUE_H

#include "mlir/IR/Value.h"

namespace mlir::linalg {
class GenericOp;
} // namespace mlir::linalg

namespace mlir::dtensor {

/// `Relu` is `arith.maxnumf`, since no library promises to propagate NaN as
/// `arith.maximumf` does. `Gelu` is the tanh approximation.
enum class Activation : uint8_t { None, Relu, Gelu };

/// activation(matmul + bias) or matmul + init, in f32 or rounded to the type of
/// the matmul's inputs.
struct Epilogue {
  /// Returns the epilogue that `user` applies to the f32 result of `matmul`, or
  /// nullopt if `user` does anything else. Intermediate roundings to the result
  /// type of `user` are ignored.
  static std::optional<Epilogue> match(linalg::GenericOp matmul,
                                       linalg::GenericOp user);

  /// Null, or a vector that has the element type of the result.
  OpOperand *bias = nullptr;
  Activation activation = Activation::None;
  /// Whether it adds the old value of its result.
  bool accumulates = false;
};

} // namespace mlir::dtensor

#endif // DTENSOR_DIALECT_KERNEL_TRANSFORMS_EPILOGUE_H
