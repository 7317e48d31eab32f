//===- EarlyRegion.h - Memory that a backward releases ----------*- C++ -*-===//
//
// A backward often peaks at its end, when all gradients exist, although its
// largest temporaries are long dead by then. The buffers that only the earlier
// stages use can go into a region that the caller frees like a saved value.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_MEMORY_EARLYREGION_H
#define DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_MEMORY_EARLYREGION_H

#include "Memory/Arena.h"

namespace mlir::dtensor {

struct EarlyRegion {
  Arena arena;
  /// The first release of the stage at whose start the region is released.
  memref::DeallocOp stage;
};

/// Finds the stage at which releasing a region lowers the peak most. If there
/// is one, arranges `workspace` again without the buffers of that region.
/// `workspace` must hold all of `temporaries`.
std::optional<EarlyRegion> splitOffEarlyRegion(func::FuncOp function,
                                               ArrayRef<Temporary> temporaries,
                                               Arena &workspace, Sizes &sizes);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_MEMORY_EARLYREGION_H
