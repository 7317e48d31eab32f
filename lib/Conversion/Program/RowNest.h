//===- RowNest.h - A kernel.rows as loops and strides -----------*- C++ -*-===//
//
// The target-neutral form of fused stages: one nest whose parallel loops pick a
// row and whose carried loops pick a column, with the bodies that run in it. A
// buffer that several stages index alike is one access, which is how a kernel
// knows what it may keep in a register.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_PROGRAM_ROWNEST_H
#define DTENSOR_LIB_CONVERSION_PROGRAM_ROWNEST_H

#include "Program/LoopNest.h"
#include "dtensor/Dialect/Kernel/IR/Kernel.h"

namespace mlir::dtensor {

class KernelContext;

struct RowNest {
  /// Fails with a message if there is no code for a stage.
  static FailureOr<RowNest> get(kernel::RowsOp op, const HostValues &values,
                                CodeBuilder &host);

  /// Ties a block argument or a linalg.index of a body to an access.
  struct Use {
    Value value;
    size_t access = 0;
    /// For an output that reduces the columns.
    Operation *combiner = nullptr;
  };

  struct Stage {
    /// Runs a stage with no columns on `scalars`, which has a row's value for
    /// each access. It has no effect unless `isActive`, if that is not null.
    void runOnRow(CodeBuilder &builder, KernelContext &context,
                  MutableArrayRef<Value> scalars, Value isActive = {}) const;

    Block *body = nullptr;
    bool hasColumns = false;
    /// The inputs include the old values of outputs that are not reduced.
    SmallVector<Use, 4> inputs, outputs;
  };

  struct Role {
    /// If not, there is one element for a whole row.
    bool hasColumns = false;
    bool isWritten = false;
    /// Whether nothing outside uses the buffer.
    bool isPrivate = false;
  };

  /// It has no body, and none of its accesses counts as an output.
  LoopNest nest;
  /// For each access.
  SmallVector<Role> roles;
  SmallVector<Stage, 0> stages;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_PROGRAM_ROWNEST_H
