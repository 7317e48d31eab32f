//===- GroupedProduct.h - Code for compute.grouped_matmul -------*- C++ -*-===//
//
// The groups' sizes are data. A host that can read them calls the GEMM once for
// each group. A GPU's host would have to wait for the device to do so, and
// cuBLASLt takes no sizes from the device. So there, kernels copy the groups
// into the tiles of GroupTiles.h, one batched GEMM multiplies those, and a
// kernel collects the results. Tiles of rows find their group's matrix through
// a table of addresses, so that no weights are copied.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_PROGRAM_GROUPEDPRODUCT_H
#define DTENSOR_LIB_CONVERSION_PROGRAM_GROUPEDPRODUCT_H

#include "Program/LibraryCalls.h"
#include "dtensor/Dialect/Compute/IR/LibraryOps.h"

namespace mlir::dtensor {

/// `views` are those of the operands, in the order that `op` describes.
LogicalResult emitGroupedProduct(compute::GroupedMatmulOp op,
                                 ArrayRef<View> views,
                                 const LibraryTarget &target);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_PROGRAM_GROUPEDPRODUCT_H
