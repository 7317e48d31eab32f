//===- RowNest.h - The sweeps of a dispatch as loops ------------*- C++ -*-===//
//
// A target-independent description of a dispatch with a rank: loop nests whose
// parallel loops select a row and whose carried loops select a column, and the
// sweeps that run in them. A tensor that several sweeps index alike is a single
// access, which tells a kernel that it may keep the value in a register.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_CODEGEN_ROWNEST_H
#define DTENSOR_LIB_CONVERSION_CODEGEN_ROWNEST_H

#include "Codegen/LoopNest.h"
#include "dtensor/Dialect/Kernel/IR/Kernel.h"

namespace mlir::dtensor {

struct RowNest {
  /// Fails with a message if code cannot be generated for some sweep.
  static FailureOr<RowNest> get(kernel::DispatchOp op, const HostValues &values,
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
    SmallVector<Use, 4> getReduced() const;

    Block *body = nullptr;
    /// Which of `nests` has its columns, if it has any.
    std::optional<size_t> nest;
    /// The inputs include the old values of outputs that have no combiner.
    SmallVector<Use, 4> inputs, outputs;
  };

  struct Role {
    /// Which of `nests` has its columns. If none, it has one element a row.
    std::optional<size_t> nest;
    /// Which of `sweeps` computes it.
    std::optional<size_t> writer;
    /// Whether it is a loop index. Any other access with no pointer is private.
    bool isIndex = false;
    /// Whether it has memory, but nothing reads that after the dispatch.
    bool isScratch = false;
    /// Whether it is summed over the rows of a tile.
    bool isColumnSum = false;
  };

  /// Consecutive rows whose column sums are added up. The last parallel loop
  /// runs over the rows of one tile.
  struct Tile {
    /// The access for the index of the loop that is tiled, and that loop's
    /// extent, which the last tile may exceed.
    size_t index;
    Size end;
  };

  /// Any of the nests, for their rows and accesses.
  const LoopNest &getRows() const { return nests.front(); }
  /// The nest that says which elements `access` has.
  const LoopNest &getNestOf(size_t access) const {
    return nests[roles[access].nest.value_or(0)];
  }

  /// There is one for each shape of columns. They differ only in their carried
  /// loops. Their `body` is null and their `numOutputs` is 0. An access has an
  /// `initial` value if it is reduced.
  SmallVector<LoopNest, 0> nests;
  /// The role of each access.
  SmallVector<Role, 0> roles;
  SmallVector<Sweep, 0> sweeps;
  std::optional<Tile> tile;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_CODEGEN_ROWNEST_H
