//===- Bufferize.cpp - From tensors to buffers ----------------------------===//

#include "BucketSlots.h"
#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Dialect/Kernel/IR/Kernel.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "dtensor/Dialect/Utils/LocalSizes.h"
#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/Bufferization/Transforms/OneShotAnalysis.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_BUFFERIZEPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// Removes duplicate waits, and makes the remaining wait of each collective use
/// its input. One-Shot then keeps that buffer intact while the collective runs.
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

/// Rewrites the signature of `function` to dense buffers, with read-only
/// arguments. One-Shot Module Bufferize would do this in quadratic time, as it
/// compares each argument with each result.
static void bufferizeSignature(func::FuncOp function) {
  auto getBufferType = [](Value tensor) {
    return bufferization::getMemRefTypeWithStaticIdentityLayout(
        cast<TensorType>(tensor.getType()));
  };
  Operation *terminator = function.front().getTerminator();
  OpBuilder builder(terminator);
  for (OpOperand &result : terminator->getOpOperands())
    if (isa<TensorType>(result.get().getType()))
      result.set(bufferization::ToBufferOp::create(
          builder, terminator->getLoc(), getBufferType(result.get()),
          result.get(), /*read_only=*/true));

  builder.setInsertionPointToStart(&function.front());
  for (BlockArgument argument : function.getArguments()) {
    Type type = argument.getType();
    if (!isa<TensorType>(type))
      continue;
    argument.setType(getBufferType(argument));
    auto tensor = bufferization::ToTensorOp::create(
        builder, argument.getLoc(), type, argument, /*restrict=*/true,
        /*writable=*/false);
    argument.replaceAllUsesExcept(tensor, tensor);
  }
  function.setFunctionType(builder.getFunctionType(
      function.front().getArgumentTypes(), terminator->getOperandTypes()));
}

/// One-Shot compares each use of a tensor with all its other uses, which is
/// slow for a tensor that every layer reads. So each use of such a tensor gets
/// a read-only tensor of its own.
static void separateManyUses(func::FuncOp function) {
  constexpr unsigned manyUses = 100;
  Block &body = function.front();
  auto cloneForEachUse = [&](Operation *op) {
    for (OpOperand &use : llvm::make_early_inc_range(op->getUses()))
      use.set(OpBuilder(body.findAncestorOpInBlock(*use.getOwner()))
                  .clone(*op)
                  ->getResult(0));
  };
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(body))) {
    for (Value value : op.getResults()) {
      auto type = dyn_cast<RankedTensorType>(value.getType());
      if (!type || !value.hasNUsesOrMore(manyUses))
        continue;
      auto ofBuffer = dyn_cast<bufferization::ToTensorOp>(op);
      if ((ofBuffer && !ofBuffer.getWritable()) ||
          isa<arith::ConstantOp, tensor::EmptyOp, tensor::CastOp,
              tensor::CollapseShapeOp, tensor::ExpandShapeOp,
              tensor::ExtractSliceOp>(op)) {
        cloneForEachUse(&op);
        continue;
      }
      // Read from a copy, since a later op may overwrite this op's buffer.
      OpBuilder builder(op.getNextNode());
      auto copy = bufferization::AllocTensorOp::create(
          builder, op.getLoc(), type, ValueRange(), value);
      Value buffer = bufferization::ToBufferOp::create(
          builder, op.getLoc(),
          bufferization::getMemRefTypeWithStaticIdentityLayout(type), copy,
          /*read_only=*/true);
      auto tensor = bufferization::ToTensorOp::create(
          builder, op.getLoc(), type, buffer, /*restrict=*/true,
          /*writable=*/false);
      value.replaceAllUsesExcept(tensor, copy);
      cloneForEachUse(tensor);
    }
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
  // Writing a slice in place leaves a copy between two equal subviews. CSE
  // makes them one value, so that the copy can be dropped.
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
      bufferizeSignature(function);
      separateManyUses(function);
    }

    bufferization::OneShotBufferizationOptions options;
    options.bufferAlignment = 0;
    options.checkParallelRegions = false;
    options.opFilter.denyOperation([](Operation *op) {
      return op->getParentOfType<kernel::DispatchOp>() != nullptr;
    });
    bufferization::BufferizationState state;
    if (failed(runOneShotBufferize(getOperation(), options, state)))
      return signalPassFailure();

    for (auto function : getOperation().getOps<func::FuncOp>()) {
      giveResultsOwnAllocations(function);
      eraseDeadOps(function);
      if (failed(resolveSizes(function)))
        return signalPassFailure();
      generalizeCopies(rewriter, function);
      eraseDeadOps(function);
      computeInBucketSlots(function);
      eraseDeadOps(function);
    }
  }
};
} // namespace
