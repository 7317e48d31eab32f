//===- ThreadKernel.h - A loop nest as a grid of threads --------*- C++ -*-===//
//
// Neighbouring threads take neighbouring elements, so that their accesses
// coalesce. Usually each thread has one position of the parallel loops. Where
// the neighbours lie along a reduction, a whole block shares the position and
// combines its threads' partial results in shared memory.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_THREADKERNEL_H
#define DTENSOR_LIB_CONVERSION_GPU_THREADKERNEL_H

#include "Program/NestBuilder.h"

namespace mlir::dtensor {

/// A kernel strides over its work, so it is right with any number of blocks.
struct LaunchShape {
  /// The positions of the parallel loops, and how many one block takes at once.
  Size positions;
  int64_t positionsPerBlock;
  int64_t threads;
};

/// Gives each thread its own positions of `loops`.
LaunchShape emitThreadLoop(CodeBuilder &builder, ArrayRef<Loop> loops,
                           size_t numAccesses,
                           function_ref<void(const Position &)> body);

/// Runs `nest`. `getSharedMemory` gives the address of at least so many bytes.
LaunchShape
emitThreadKernel(CodeBuilder &builder, KernelContext &context,
                 const LoopNest &nest,
                 function_ref<Value(int64_t bytes)> getSharedMemory);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_THREADKERNEL_H
