//===- Pipelines.h - The passes in their working order ----------*- C++ -*-===//

#ifndef DTENSOR_PIPELINES_PIPELINES_H
#define DTENSOR_PIPELINES_PIPELINES_H

#include "mlir/Pass/PassManager.h"

namespace mlir::dtensor {

/// From an exported graph to the program that every rank runs. A function that
/// is per-rank already is left alone. Of a joint graph this keeps the `entry`,
/// "forward" or "backward", or both if that is empty.
void buildSpmdPipeline(OpPassManager &pm, StringRef entry = "");

void registerPipelines();

} // namespace mlir::dtensor

#endif // DTENSOR_PIPELINES_PIPELINES_H
