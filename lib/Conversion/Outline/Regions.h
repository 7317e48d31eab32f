//===- Regions.h - The manifest's records of regions ------------*- C++ -*-===//

#ifndef DTENSOR_LIB_CONVERSION_OUTLINE_REGIONS_H
#define DTENSOR_LIB_CONVERSION_OUTLINE_REGIONS_H

#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "llvm/Support/JSON.h"

namespace mlir::dtensor {

/// Whether `alloc`, which is not a result, stands for a region and not for the
/// workspace.
bool isRegion(memref::AllocOp alloc);

/// Returns the record of the region `alloc`, without its size. Fails with a
/// message if the region is misused.
FailureOr<llvm::json::Object> describeRegion(memref::AllocOp alloc);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_OUTLINE_REGIONS_H
