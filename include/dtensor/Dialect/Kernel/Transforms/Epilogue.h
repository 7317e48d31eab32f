//===- Epilogue.h - What a library can do after a product -------*- C++ -*-===//
//
// The pass that groups a product with its epilogue and the code that calls the
// library both take their definition from here.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_KERNEL_TRANSFORMS_EPILOGUE_H
#define DTENSOR_DIALECT_KERNEL_TRANSFORMS_EPILOGUE_H

#include "mlir/IR/Value.h"

namespace mlir::linalg {
class GenericOp;
} // namespace mlir::linalg

namespace mlir::dtensor {

/// `Relu` is `arith.maxnumf`, since no library promises to keep a NaN as
/// `arith.maximumf` does. `Gelu` is the form with tanh.
enum class Activation : uint8_t { None, Relu, Gelu };

/// activation(product + bias), in f32 or rounded to the factors' type.
struct Epilogue {
  /// What `user` does with the f32 result of `product`, if that is all it does.
  /// Rounding to its own result's type along the way is disregarded.
  static std::optional<Epilogue> match(linalg::GenericOp product,
                                       linalg::GenericOp user);

  /// Null, or a vector with the elements' type of the result.
  OpOperand *bias = nullptr;
  Activation activation = Activation::None;
};

} // namespace mlir::dtensor

#endif // DTENSOR_DIALECT_KERNEL_TRANSFORMS_EPILOGUE_H
