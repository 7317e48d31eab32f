//===- Pipelines.h - The passes in their working order ----------*- C++ -*-===//

#ifndef DTENSOR_PIPELINES_PIPELINES_H
#define DTENSOR_PIPELINES_PIPELINES_H

#include "mlir/Pass/PassManager.h"

namespace mlir::dtensor {

/// From an exported graph to the program that every rank runs. A function that
/// is per-rank already is left alone.
void buildSpmdPipeline(OpPassManager &pm);

void registerPipelines();

} // namespace mlir::dtensor

#endif // DTENSOR_PIPELINES_PIPELINES_H
