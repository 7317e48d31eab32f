//===- Gpu.h - Running a GPU program on tensors of the host -----*- C++ -*-===//
//
// CUDA's functions are looked up through the runtime, so the tool also starts
// on a machine that has no CUDA.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TOOLS_DTENSOR_RUN_GPU_H
#define DTENSOR_TOOLS_DTENSOR_RUN_GPU_H

#include "dtensor/Runtime/Runtime.h"
#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/Error.h"

namespace mlir::dtensor {

/// Makes the GPU of `rank` current.
llvm::Error selectGpu(int64_t rank, int64_t numRanks);

/// Says why, for each group that could have used peer memory and does not.
void noteTransports(const DTensorInstance *instance);

/// Copies all `buffers` to the GPU, runs, and copies them back.
llvm::Error runOnGpu(DTensorInstance *instance,
                     llvm::ArrayRef<llvm::MutableArrayRef<std::byte>> buffers);

} // namespace mlir::dtensor

#endif // DTENSOR_TOOLS_DTENSOR_RUN_GPU_H
