//===- Generics.h - Outlining generics one by one ---------------*- C++ -*-===//

#ifndef DTENSOR_LIB_CONVERSION_OUTLINE_GENERICS_H
#define DTENSOR_LIB_CONVERSION_OUTLINE_GENERICS_H

#include "Outline/Matmul.h"
#include "Outline/Outliner.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace mlir::dtensor {

class GenericOutliner {
public:
  /// Adds the pattern for `linalg.generic` to `outliner`.
  explicit GenericOutliner(Outliner &outliner);
  virtual ~GenericOutliner() = default;

protected:
  virtual void emitNest(const LoopNest &nest) = 0;
  virtual void emitGemm(const Gemm &gemm) = 0;
  /// By default, calls `emitGemm` at each position of the outer loops.
  virtual void emitMatmul(const Matmul &matmul);

  /// Emits each of `generics` as its own kernel, and then any pending fills.
  LogicalResult emitOneByOne(ArrayRef<linalg::GenericOp> generics);

  Outliner &outliner;
  HostBuilder &host;
  const HostValues &values;

private:
  LogicalResult emitGeneric(linalg::GenericOp op);
  /// Emits the fills in `pendingFills` as kernels of their own.
  LogicalResult flushFills();
  /// If the last pending fill initializes `output` of the reduction `op`, and
  /// `op` writes all of that buffer, returns the fill's value. Otherwise null.
  Value peekFill(linalg::GenericOp op, size_t output);
  /// Emits `copy` under a runtime check that skips it if the caller passed one
  /// buffer for both the argument and its new value.
  LogicalResult emitCopyIfApart(linalg::GenericOp copy);

  /// Fills that are deferred, in program order, because the next op may be able
  /// to start from their value and make them unnecessary.
  SmallVector<linalg::GenericOp> pendingFills;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_OUTLINE_GENERICS_H
