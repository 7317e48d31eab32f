//===- Nccl.h - Collectives as NCCL calls -----------------------*- C++ -*-===//
//
// The only lowering of collectives. A CPU program makes the same NCCL calls as
// a GPU program, and the runtime decides which implementation they resolve to.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_PROGRAM_NCCL_H
#define DTENSOR_LIB_CONVERSION_PROGRAM_NCCL_H

#include "Outline/HostBuilder.h"

namespace mlir::dtensor {

/// Enqueues `start`, whose buffers are dense, on `stream`.
LogicalResult emitNcclCall(HostBuilder &host, Manifest &manifest,
                           const HostValues &values,
                           collective::StartOpInterface start, Value stream);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_PROGRAM_NCCL_H
