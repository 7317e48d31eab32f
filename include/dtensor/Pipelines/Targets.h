//===- Targets.h - From an exported graph to a program ----------*- C++ -*-===//
//
// The whole compiler, for each target. Both end in the LLVM dialect.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_PIPELINES_TARGETS_H
#define DTENSOR_PIPELINES_TARGETS_H

#include "mlir/Pass/PassManager.h"

namespace mlir::dtensor {

/// A `vectorBits` of 0 stands for this CPU's. A program has one `entry`: the
/// "forward", or the "backward" of a joint graph.
void buildCpuPipeline(OpPassManager &pm, int64_t vectorBits = 0,
                      StringRef entry = "forward");
void buildGpuPipeline(OpPassManager &pm, StringRef chip,
                      StringRef entry = "forward",
                      StringRef deviceCode = "fatbin",
                      bool decomposeAttention = false);

void registerTargetPipelines();

} // namespace mlir::dtensor

#endif // DTENSOR_PIPELINES_TARGETS_H
