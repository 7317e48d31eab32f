//===- RegisteredRegion.h - Buffers for symmetric kernels -------*- C++ -*-===//
//
// NCCL runs a collective with its symmetric kernels if both buffers are in
// registered memory, at the same offsets on every rank. Only such buffers go
// into the registered region, so that the offsets there do not depend on what
// else a rank computes.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_MEMORY_REGISTEREDREGION_H
#define DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_MEMORY_REGISTEREDREGION_H

#include "Memory/Arena.h"
#include "dtensor/Analysis/BufferBounds.h"

namespace mlir::dtensor {

/// Removes from `temporaries` the buffers of the collectives that may have
/// `minBytes` or more and that have a symmetric kernel. Returns them. The two
/// buffers of a collective that works in place become one.
SmallVector<Temporary>
takeRegisteredBuffers(func::FuncOp function,
                      SmallVector<Temporary> &temporaries, Shapes &shapes,
                      BufferBounds &bounds, int64_t minBytes);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_MEMORY_REGISTEREDREGION_H
