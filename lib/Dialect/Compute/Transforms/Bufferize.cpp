//===- Bufferize.cpp - From tensors to buffers ----------------------------===//

#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/Compute/Transforms/Buffers.h"
#include "dtensor/Dialect/Compute/Transforms/Generics.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/Bufferization/Transforms/OneShotAnalysis.h"
#include "mlir/Dialect/Bufferization/Transforms/OneShotModuleBufferize.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_BUFFERIZEPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// Leaves each collective one wait, which reads the collective's input so that
/// nothing overwrites it in flight.
static void keepInputsUntilWaits(func::FuncOp function) {
  DenseMap<Value, collective::WaitOp> firstWaits;
  for (auto wait :
       llvm::make_early_inc_range(function.getOps<collective::WaitOp>())) {
    if (!wait.getResult())
      continue;
    auto [first, isFirst] = firstWaits.try_emplace(wait.getFuture(), wait);
    if (isFirst) {
      wait.getKeptMutable().assign(wait.getStart().getInput());
      continue;
    }
    wait->replaceAllUsesWith(first->second);
    wait.erase();
  }
  eraseDeadOps(function);
}

static void giveResultsOwnAllocations(func::FuncOp function) {
  Operation *terminator = function.front().getTerminator();
  OpBuilder builder(terminator);
  DenseSet<Operation *> returned;
  for (OpOperand &result : terminator->getOpOperands()) {
    if (!isa<MemRefType>(result.get().getType()))
      continue;
    memref::AllocOp alloc = getWholeAllocation(result.get());
    if (!alloc || !returned.insert(alloc).second)
      result.set(copyToDense(builder, terminator->getLoc(), result.get()));
  }
}

static void generalizeCopies(RewriterBase &rewriter, func::FuncOp function) {
  // A slice that was written in place is copied onto an equal subview.
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance, function);
  for (auto copy :
       llvm::make_early_inc_range(function.getOps<memref::CopyOp>())) {
    rewriter.setInsertionPoint(copy);
    if (copy.getSource() != copy.getTarget())
      linalg::CopyOp::create(rewriter, copy.getLoc(), copy.getSource(),
                             copy.getTarget());
    rewriter.eraseOp(copy);
  }
  normalizeLinalgOps(function);
}

namespace {
struct Bufferize : dtensor::impl::BufferizePassBase<Bufferize> {
  void runOnOperation() override {
    IRRewriter rewriter(&getContext());
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      if (failed(verifyStraightLine(function)))
        return signalPassFailure();
      keepInputsUntilWaits(function);
      for (BlockArgument argument : function.getArguments())
        if (isa<TensorType>(argument.getType()))
          function.setArgAttr(
              argument.getArgNumber(),
              bufferization::BufferizationDialect::kWritableAttrName,
              rewriter.getBoolAttr(false));
    }

    bufferization::OneShotBufferizationOptions options;
    options.bufferizeFunctionBoundaries = true;
    options.setFunctionBoundaryTypeConversion(
        bufferization::LayoutMapOption::IdentityLayoutMap);
    options.bufferAlignment = 0;
    options.checkParallelRegions = false;
    bufferization::BufferizationState state;
    if (failed(runOneShotModuleBufferize(getOperation(), options, state)))
      return signalPassFailure();

    for (auto function : getOperation().getOps<func::FuncOp>()) {
      giveResultsOwnAllocations(function);
      eraseDeadOps(function);
      if (failed(resolveSizes(function)))
        return signalPassFailure();
      generalizeCopies(rewriter, function);
      eraseDeadOps(function);
    }
  }
};
} // namespace
