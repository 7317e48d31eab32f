//===- BufferBounds.h - How large a buffer may be ---------------*- C++ -*-===//
//
// Memory is planned once for all ranks, but uneven shards make a buffer's size
// depend on the rank. This analysis bounds such sizes from above.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_ANALYSIS_BUFFERBOUNDS_H
#define DTENSOR_ANALYSIS_BUFFERBOUNDS_H

#include "dtensor/Analysis/Shapes.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "mlir/Analysis/DataFlowFramework.h"

#include <memory>

namespace mlir::dtensor {

/// Upper bounds, over all ranks, on the sizes of a function's buffers, as
/// expressions of its symbolic sizes.
class BufferBounds {
public:
  BufferBounds(func::FuncOp function, Shapes &shapes)
      : function(function), shapes(shapes) {}

  /// An upper bound on the bytes of a `memref.alloc` or a `memref.view`. Emits
  /// an error if the size has no bound, or is too large to address even at the
  /// lowest sizes.
  FailureOr<AffineExpr> getMaxBytes(Value buffer);
  /// An upper bound on dimension `dim` of a tensor or a buffer, or null.
  AffineExpr getMaxSize(Value shaped, int64_t dim);
  /// That bound at the typical sizes, if there is one.
  std::optional<int64_t> getTypicalMaxSize(Value shaped, int64_t dim);
  /// The larger of the bytes that a rank sends and the bytes that it receives,
  /// at the typical sizes.
  FailureOr<int64_t> getTypicalBytes(collective::StartOpInterface start);

private:
  /// An interval that includes both of its ends.
  struct Bounds {
    AffineExpr low, high;
  };

  Bounds bound(Value index);
  std::optional<Bounds> boundArithmetic(Operation *op);
  Bounds boundByConstants(Value index);

  func::FuncOp function;
  Shapes &shapes;
  DenseMap<Value, Bounds> known;
  /// MLIR's integer range analysis. It is run only once some size is beyond
  /// what `boundArithmetic` handles.
  std::unique_ptr<DataFlowSolver> solver;
};

} // namespace mlir::dtensor

#endif // DTENSOR_ANALYSIS_BUFFERBOUNDS_H
