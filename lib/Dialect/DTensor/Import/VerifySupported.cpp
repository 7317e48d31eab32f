//===- VerifySupported.cpp - Refusing ops that cannot be compiled ---------===//

#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/Compute/IR/Compute.h"
#include "dtensor/Dialect/DTensor/IR/DTensor.h"
#include "dtensor/Dialect/DTensor/IR/ShardingRule.h"
#include "dtensor/Dialect/DTensor/Import/Passes.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "dtensor/Dialect/Kernel/IR/Kernel.h"
#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_VERIFYSUPPORTEDPASS
#include "dtensor/Dialect/DTensor/Import/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

static bool isKnown(Operation *op) {
  using namespace tensor;
  if (isa<arith::ScalingExtFOp, arith::ScalingTruncFOp>(op))
    return false;
  // A per-rank function may come from any later point of the pipeline.
  if (isa_and_present<memref::MemRefDialect,
                      bufferization::BufferizationDialect>(op->getDialect()) &&
      op->getParentOfType<func::FuncOp>()->hasAttr(attr_names::perRank))
    return true;
  return isa_and_present<arith::ArithDialect, math::MathDialect, DTensorDialect,
                         collective::CollectiveDialect, compute::ComputeDialect,
                         flow::FlowDialect, kernel::KernelDialect>(
             op->getDialect()) ||
         isa<linalg::LinalgOp, linalg::IndexOp, linalg::SoftmaxOp,
             linalg::YieldOp, CastOp, CollapseShapeOp, ConcatOp, DimOp, EmptyOp,
             ExpandShapeOp, ExtractOp, ExtractSliceOp, FromElementsOp,
             GenerateOp, bufferization::AllocTensorOp, InsertOp, InsertSliceOp,
             PadOp, RankOp, ReshapeOp, SplatOp, tensor::YieldOp, scf::ForOp,
             scf::WhileOp, scf::IfOp, scf::ConditionOp, scf::YieldOp,
             cf::AssertOp, affine::AffineApplyOp, affine::AffineMinOp,
             affine::AffineMaxOp, func::ReturnOp>(op);
}

/// If `op` is control flow that --flow-outline will not find, returns the op
/// around it that is in the way.
static Operation *findObstacle(Operation *op) {
  bool isOnScalars =
      isa<scf::IfOp>(op) &&
      !op->walk([](Operation *nested) {
           return WalkResult(failure(llvm::any_of(nested->getResultTypes(),
                                                  llvm::IsaPred<ShapedType>)));
         }).wasInterrupted();
  if (!isa<scf::ForOp, scf::WhileOp, scf::IfOp>(op) || isOnScalars)
    return nullptr;
  Operation *outer = op->getParentOp();
  while (isa<scf::ForOp, scf::WhileOp, scf::IfOp, CallOp>(outer))
    outer = outer->getParentOp();
  return isa<func::FuncOp>(outer) && !outer->hasAttr(attr_names::perRank)
             ? nullptr
             : outer;
}

static bool divides(AffineMap map) {
  return llvm::any_of(map.getResults(), [](AffineExpr expr) {
    return expr
        .walk([](AffineExpr part) {
          return WalkResult(failure(
              llvm::is_contained({AffineExprKind::FloorDiv,
                                  AffineExprKind::CeilDiv, AffineExprKind::Mod},
                                 part.getKind())));
        })
        .wasInterrupted();
  });
}

/// Says why `op` cannot be compiled, or returns an empty string.
static std::string findProblem(Operation *op) {
  if (auto call = dyn_cast<func::CallOp>(op))
    return "'" + call.getCallee().str() + "' has no body that can be inlined";
  if (isa<cf::BranchOp, cf::CondBranchOp, cf::SwitchOp>(op))
    return "a graph is one block; use scf.if, scf.for or scf.while";
  // An op of another dialect that is only left over will be erased.
  if (!isKnown(op) && !isOpTriviallyDead(op))
    return isa<ShardingRuleOpInterface>(op)
               ? "it has a sharding rule, but no code; run --dtensor-spmd, and "
                 "then convert it to linalg"
               : "convert it to the ops of linalg, tensor, arith, math and scf";
  if (Operation *outer = findObstacle(op))
    return isa<func::FuncOp>(outer)
               ? "a per-rank function has no loops, and no branches on tensors"
               : "it is inside '" + outer->getName().getStringRef().str() + "'";
  if (auto structured = dyn_cast<linalg::LinalgOp>(op);
      structured && llvm::any_of(structured.getIndexingMapsArray(), divides))
    return "its indexing maps have a floordiv, a ceildiv or a mod";
  return "";
}

namespace {
struct VerifySupportedPass
    : dtensor::impl::VerifySupportedPassBase<VerifySupportedPass> {
  void runOnOperation() override {
    // A graph may have the same op in every layer.
    DenseSet<OperationName> refused;
    getOperation().getBody().walk<WalkOrder::PreOrder>([&](Operation *op) {
      std::string problem = findProblem(op);
      if (problem.empty())
        return WalkResult::advance();
      if (refused.insert(op->getName()).second)
        emitError(op->getLoc())
            << "cannot compile '" << op->getName() << "': " << problem;
      return WalkResult::skip();
    });
    if (!refused.empty())
      return signalPassFailure();
    markAllAnalysesPreserved();
  }
};
} // namespace
