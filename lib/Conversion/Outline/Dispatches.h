//===- Dispatches.h - Outlining a dispatch by its strategy ------*- C++ -*-===//
//
// Reads the body of a dispatch as a loop nest, as rows or as a library call,
// and hands that to the target. A generic on buffers, such as a copy that
// bufferization has added, is outlined like a dispatch of its own.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_OUTLINE_DISPATCHES_H
#define DTENSOR_LIB_CONVERSION_OUTLINE_DISPATCHES_H

#include "Codegen/RowNest.h"
#include "Outline/FusedMatmul.h"
#include "Outline/Outliner.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace mlir::dtensor {

class DispatchOutliner {
public:
  /// Adds the patterns for dispatches and generics to `outliner`.
  DispatchOutliner(Outliner &outliner, bool hasEpilogues);
  virtual ~DispatchOutliner() = default;

protected:
  virtual void emitNest(const LoopNest &nest) = 0;
  virtual LogicalResult emitRows(const RowNest &rows) = 0;
  virtual program::MatmulOp emitGemm(const Gemm &gemm, Value bias,
                                     Activation activation) = 0;
  /// For the strategies `skinny_matmul` and `scatter`, which follow a plan.
  virtual LogicalResult emitPlanned(kernel::DispatchOp op) = 0;
  /// The kernels of `emit` are independent, and may share a launch.
  virtual void sideBySide(int64_t /*threads*/, function_ref<void()> emit) {
    emit();
  }
  /// The kernels of `emit` run before any that share a launch.
  virtual void inOrder(function_ref<void()> emit) { emit(); }

  Outliner &outliner;
  HostBuilder &host;
  const HostValues &values;

private:
  /// Runs `emit` unless `op` is a copy that is marked as in place, and the
  /// caller has passed one buffer for the argument and for its new value.
  LogicalResult unlessInPlace(Operation *op,
                              function_ref<LogicalResult()> emit);
  LogicalResult emitDispatch(kernel::DispatchOp op);
  LogicalResult emitSideBySide(kernel::DispatchOp op);
  LogicalResult emitGeneric(linalg::GenericOp op,
                            kernel::StrategyAttr strategy = {});
  void emitMatmul(const FusedMatmul &call);

  bool hasEpilogues;
  /// In a `side_by_side` dispatch, collects the matmuls for its single call.
  SmallVector<program::MatmulOp> *group = nullptr;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_OUTLINE_DISPATCHES_H
