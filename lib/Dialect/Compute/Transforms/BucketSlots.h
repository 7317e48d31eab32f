//===- BucketSlots.h - Computing a bucket's members in place ----*- C++ -*-===//

#ifndef DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_BUCKETSLOTS_H
#define DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_BUCKETSLOTS_H

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::dtensor {

/// Where a buffer is only written by one op and then copied to its slot in a
/// bucket, lets that op write to the slot. Fusion cannot do so, since the copy
/// reads the buffer flattened.
void computeInBucketSlots(func::FuncOp function);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_BUCKETSLOTS_H
