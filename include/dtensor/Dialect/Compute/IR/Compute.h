//===- Compute.h - The compute dialect --------------------------*- C++ -*-===//
//
// The few tensor ops that linalg's indexing maps cannot describe.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_COMPUTE_IR_COMPUTE_H
#define DTENSOR_DIALECT_COMPUTE_IR_COMPUTE_H

#include "dtensor/Dialect/DTensor/IR/DTensor.h"
#include "dtensor/Dialect/DTensor/IR/ShardingRule.h"
#include "mlir/Interfaces/DestinationStyleOpInterface.h"

#include "dtensor/Dialect/Compute/IR/ComputeDialect.h.inc"

#define GET_OP_CLASSES
#include "dtensor/Dialect/Compute/IR/ComputeOps.h.inc"

#endif // DTENSOR_DIALECT_COMPUTE_IR_COMPUTE_H
