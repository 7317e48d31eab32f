//===- RowNest.h - A kernel.rows as loops and strides -----------*- C++ -*-===//
//
// A target-independent description of a `kernel.rows`: one loop nest whose
// parallel loops select a row and whose carried loops select a column, and the
// sweeps that run in it. A buffer that several sweeps index alike is a single
// access, which tells a kernel that it may keep the value in a register.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_CODEGEN_ROWNEST_H
#define DTENSOR_LIB_CONVERSION_CODEGEN_ROWNEST_H

#include "Codegen/LoopNest.h"
#include "dtensor/Dialect/Kernel/IR/Kernel.h"

namespace mlir::dtensor {

class KernelContext;

struct RowNest {
  /// Fails with a message if code cannot be generated for some sweep.
  static FailureOr<RowNest> get(kernel::RowsOp op, const HostValues &values,
                                CodeBuilder &host);

  /// Ties a block argument or a linalg.index of a body to an access.
  struct Use {
    Value value;
    size_t access = 0;
    /// The op that reduces, if this is an output that is reduced over the
    /// columns.
    Operation *combiner = nullptr;
  };

  struct Sweep {
    /// Runs a sweep that has no columns. `scalars` holds the current row's
    /// value of each access, and is updated. If `isActive` is given and false,
    /// the sweep has no side effects.
    void runOnRow(CodeBuilder &builder, KernelContext &context,
                  MutableArrayRef<Value> scalars, Value isActive = {}) const;

    Block *body = nullptr;
    bool hasColumns = false;
    /// The inputs include the old values of outputs that are not reduced.
    SmallVector<Use, 4> inputs, outputs;
  };

  struct Role {
    /// If false, the access has one element for each row.
    bool hasColumns = false;
    bool isWritten = false;
    /// Whether nothing outside the `kernel.rows` uses the buffer.
    bool isPrivate = false;
  };

  /// The loops and accesses. Its `body` is null and its `numOutputs` is 0.
  LoopNest nest;
  /// The role of each access of `nest`.
  SmallVector<Role> roles;
  SmallVector<Sweep, 0> sweeps;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_CODEGEN_ROWNEST_H
