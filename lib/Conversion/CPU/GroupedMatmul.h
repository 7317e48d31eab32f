//===- GroupedMatmul.h - A grouped matmul as a loop of matmuls --*- C++ -*-===//
//
// The sizes of the groups are in a tensor. A CPU program reads them, and calls
// the GEMM once for each group.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_CPU_GROUPEDMATMUL_H
#define DTENSOR_LIB_CONVERSION_CPU_GROUPEDMATMUL_H

#include "Codegen/BodyTranslator.h"
#include "Outline/HostBuilder.h"
#include "dtensor/Dialect/Compute/IR/LibraryOps.h"

namespace mlir::dtensor {

LogicalResult multiplyEachGroup(HostBuilder &host, KernelContext &context,
                                compute::GroupedMatmulOp op);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_CPU_GROUPEDMATMUL_H
