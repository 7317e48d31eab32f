//===- ImportTosa.cpp - TOSA, through upstream's conversions --------------===//

#include "dtensor/Dialect/DTensor/Import/Passes.h"
#include "mlir/Conversion/TosaToArith/TosaToArith.h"
#include "mlir/Conversion/TosaToLinalg/TosaToLinalg.h"
#include "mlir/Conversion/TosaToSCF/TosaToSCF.h"
#include "mlir/Conversion/TosaToTensor/TosaToTensor.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Index/IR/IndexDialect.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Tosa/Transforms/Passes.h"
#include "mlir/IR/Iterators.h"
#include "mlir/Pass/PassManager.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_IMPORTTOSAPASS
#include "dtensor/Dialect/DTensor/Import/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

static bool isTosa(Operation *op) {
  return op->getName().getDialectNamespace() == "tosa";
}

/// Upstream's own pipeline is not used, because it canonicalizes, and its folds
/// ignore layouts.
static OpPassManager buildPipeline() {
  OpPassManager pm(func::FuncOp::getOperationName());
  pm.addPass(createTosaToSCFPass());
  pm.addPass(tosa::createTosaOptionalDecompositionsPass());
  pm.addPass(tosa::createTosaMakeBroadcastablePass());
  pm.addPass(tosa::createTosaToLinalgNamed());
  pm.addPass(tosa::createTosaToLinalg());
  pm.addPass(createTosaToTensorPass());
  pm.addPass(createTosaToArithPass({.includeApplyRescale = true}));
  return pm;
}

namespace {
struct ImportTosaPass : dtensor::impl::ImportTosaPassBase<ImportTosaPass> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    WalkResult walk = function.walk(
        [](Operation *op) { return WalkResult(failure(isTosa(op))); });
    if (!walk.wasInterrupted())
      return markAllAnalysesPreserved();
    OpPassManager pm = buildPipeline();
    if (failed(runPipeline(pm, function)))
      return signalPassFailure();
    // Shapes and zero points were operands, whose ops are left over.
    function.walk<WalkOrder::PostOrder, ReverseIterator>([](Operation *op) {
      if (isTosa(op) && isOpTriviallyDead(op))
        op->erase();
    });
  }
};
} // namespace
