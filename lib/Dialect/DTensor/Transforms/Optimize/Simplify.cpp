//===- Simplify.cpp - Fewer and smaller redistributes ---------------------===//
//
// Removes communication from a propagated graph. The layouts of the arguments
// and results are fixed, since the caller sees them, but any layout inside the
// graph may change. The pass postpones and merges reductions, hoists slices
// into the ops that feed them, and lets the redistributes of one value share
// their work.
//
//===----------------------------------------------------------------------===//

#include "Optimize/PostponeReductions.h"
#include "Optimize/WidenSums.h"
#include "PlacedGraph.h"
#include "Rules/Resharding.h"
#include "Rules/Rules.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_SIMPLIFYPASS
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// Folds the dtensor dialect's ops and erases dead ops. It does not fold other
/// dialects' ops, whose folds ignore layouts.
static void foldRedistributes(Block &body, Shapes &shapes) {
  auto eraseDeadOps = [&] {
    for (Operation &op : llvm::make_early_inc_range(llvm::reverse(body)))
      // All ranks must erase the same ops, and a `local_map`'s body may differ
      // between ranks. So its body's effects are not considered. A loop or a
      // branch is the same on all ranks, and may hold a check.
      if (isa<LocalMapOp>(op) ? op.use_empty() && !flow::containsRun(&op)
                              : isOpTriviallyDead(&op))
        shapes.erase(&op);
  };
  eraseDeadOps();
  for (Operation &op : llvm::make_early_inc_range(body)) {
    if (!isa<FromLocalOp, ToLocalOp, RedistributeOp>(op))
      continue;
    // A fold that gives no result has changed the op in place.
    SmallVector<OpFoldResult> folded;
    while (folded.empty() && succeeded(op.fold(folded)))
      ;
    if (folded.empty())
      continue;
    op.getResult(0).replaceAllUsesWith(cast<Value>(folded.front()));
    shapes.erase(&op);
  }
  eraseDeadOps();
}

/// Finds a sharding with which `op` gives `type` and needs no new collective.
/// Each operand must only need slicing, or be reduced for another user anyway,
/// or come from an op that satisfies this in turn, up to `opsLeft` ops back.
static std::optional<OpSharding> findFreeSharding(Operation *op,
                                                  const ShardingRule &rule,
                                                  Type type, Shapes &shapes,
                                                  unsigned opsLeft) {
  auto comesFree = [&](const ShardingRule::Operand &operand, Type wanted) {
    Value value = operand.use->get();
    if (!operand.isRead || isLocalReshard(value.getType(), wanted))
      return true;
    if (!getLayout(value.getType()).isPartial())
      return false;
    if (!value.hasOneUse())
      return llvm::any_of(value.getUsers(), [&](Operation *user) {
        return isa<RedistributeOp>(user) &&
               isLocalReshard(user->getResultTypes().front(), wanted);
      });
    Operation *source = value.getDefiningOp();
    if (!source || source->getNumResults() != 1 || opsLeft == 0)
      return false;
    std::optional<ShardingRule> sourceRule = getShardingRule(source, shapes);
    return sourceRule &&
           findFreeSharding(source, *sourceRule, wanted, shapes, opsLeft - 1);
  };
  if (isPinned(op))
    return std::nullopt;
  std::optional<OpSharding> found;
  forEachSharding(op, rule, type, [&](const OpSharding &sharding) {
    if (!found && sharding.results.front() == type &&
        llvm::equal(rule.operands, sharding.operands, comesFree))
      found = sharding;
  });
  return found;
}

/// Rewrites `reduce(f(x))` as `f(reduce(x))` if `f` is linear and `x` is
/// reduced for another user anyway. That saves one reduction.
static void hoistReduction(Operation *op, Shapes &shapes) {
  RedistributeOp redistribute = op->getNumResults() == 1
                                    ? getOnlyRedistribute(op->getResult(0))
                                    : nullptr;
  if (!redistribute ||
      !getLayout(redistribute.getInput().getType()).isPartial() ||
      isLocalReshard(redistribute.getInput().getType(), redistribute.getType()))
    return;
  std::optional<ShardingRule> rule = getShardingRule(op, shapes);
  if (!rule)
    return;
  if (std::optional<OpSharding> sharding = findFreeSharding(
          op, *rule, redistribute.getType(), shapes, /*opsLeft=*/3))
    reshard(op, *rule, *sharding, shapes);
}

/// If one redistribute of `value` gives what another needs, or a superset of
/// it, makes the second read the result of the first.
static void shareRedistributes(Value value) {
  SmallVector<RedistributeOp> redistributes;
  for (Operation *user : value.getUsers())
    if (auto redistribute = dyn_cast<RedistributeOp>(user))
      redistributes.push_back(redistribute);
  llvm::sort(redistributes, [](Operation *lhs, Operation *rhs) {
    return lhs->isBeforeInBlock(rhs);
  });
  for (RedistributeOp redistribute : llvm::reverse(redistributes)) {
    bool isFree = isLocalReshard(value.getType(), redistribute.getType());
    auto *source = llvm::find_if(redistributes, [&](RedistributeOp other) {
      return other != redistribute && other.getInput() == value &&
             (isFree ? other.getType() == redistribute.getType()
                     : isLocalReshard(other.getType(), redistribute.getType()));
    });
    if (source == redistributes.end())
      continue;
    if (redistribute->isBeforeInBlock(*source))
      (*source)->moveBefore(redistribute);
    redistribute.getInputMutable().assign(*source);
  }
}

/// Moves the reduction of each result, such as a gradient, from the return to
/// just after the op that computes it. The partial tensor is then freed sooner,
/// and later work can overlap the collective.
static void reduceResultsAtOnce(Block &body) {
  for (Value result : llvm::reverse(body.getTerminator()->getOperands()))
    if (auto redistribute = result.getDefiningOp<RedistributeOp>();
        redistribute && isReduction(redistribute))
      if (Operation *source = redistribute.getInput().getDefiningOp())
        redistribute->moveAfter(source);
}

namespace {
struct SimplifyPass : dtensor::impl::SimplifyPassBase<SimplifyPass> {
  using Base::Base;

  void runOnOperation() override {
    auto rewrite = [&](Shapes &shapes, ReshardPlanner &planner) {
      simplify(getOperation().front(), shapes, planner);
      return success();
    };
    if (failed(rewritePlacedGraph(getOperation(), rewrite)))
      signalPassFailure();
  }

  void simplify(Block &body, Shapes &shapes, ReshardPlanner &planner) {
    foldRedistributes(body, shapes);
    if (postpone) {
      if (widen)
        widenSums(body, shapes);
      postponeReductions(body, planner, shapes);
      foldRedistributes(body, shapes);
    }
    for (Operation *op :
         llvm::to_vector(llvm::make_pointer_range(llvm::reverse(body)))) {
      if (share)
        hoistReduction(op, shapes);
      if (hoist)
        hoistSlices(op, shapes);
    }
    foldRedistributes(body, shapes);
    if (share) {
      llvm::for_each(body.getArguments(), shareRedistributes);
      for (Operation *op : llvm::to_vector(llvm::make_pointer_range(body)))
        llvm::for_each(op->getResults(), shareRedistributes);
      foldRedistributes(body, shapes);
    }
    reduceResultsAtOnce(body);
  }
};
} // namespace
