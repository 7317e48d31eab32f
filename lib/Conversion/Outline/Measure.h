//===- Measure.h - The code of dtensor_measure ------------------*- C++ -*-===//
//
// `dtensor_measure` takes values for the symbolic sizes, and returns the sizes
// of the workspace and the regions, and the dynamic extents. It repeats the
// planned function's arithmetic on sizes with overflow checks, so it rejects
// sizes for which `dtensor_main` would overflow or access memory out of bounds.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_OUTLINE_MEASURE_H
#define DTENSOR_LIB_CONVERSION_OUTLINE_MEASURE_H

#include "mlir/IR/BuiltinOps.h"

namespace mlir::dtensor {

/// Values of the planned function that `arith` ops compute from its sizes.
struct Measures {
  struct Check {
    Value condition;
    /// Its position in the manifest's "size_checks".
    int64_t index;
  };

  SmallVector<Value> sizes;
  /// Null if there is no workspace.
  Value workspaceBytes;
  SmallVector<Value> extents, regionBytes;
  SmallVector<Check> checks;
};

/// Adds `dtensor_measure` to `module`.
void emitMeasure(ModuleOp module, const Measures &measures);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_OUTLINE_MEASURE_H
