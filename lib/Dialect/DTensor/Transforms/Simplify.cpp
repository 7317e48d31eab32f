//===- Simplify.cpp - Fewer and smaller moves -----------------------------===//
//
// Propagation has fixed what the caller sees. Inside the graph, layouts are now
// ours to change.
//
//===----------------------------------------------------------------------===//

#include "Graph.h"
#include "Moves.h"
#include "Rules.h"
#include "WidenSums.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "dtensor/Dialect/DTensor/Transforms/Remarks.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_SIMPLIFYPASS
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// Folds our own ops, and no others, and erases what is dead.
static void foldMoves(Block &body, Shapes &shapes) {
  auto eraseDeadOps = [&] {
    for (Operation &op : llvm::make_early_inc_range(llvm::reverse(body)))
      // Ranks must agree on what is dead, and a local_map's body may differ.
      if (isa<LocalMapOp>(op) ? op.use_empty() : isOpTriviallyDead(&op))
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

//===----------------------------------------------------------------------===//
// Postponing reductions
//===----------------------------------------------------------------------===//

namespace {
/// A value that has been reduced, and could be had as terms instead.
struct Postponable {
  /// Its type as terms.
  RankedTensorType pending;
  /// The least that the reductions behind it cost if it is needed reduced.
  double seconds = 0;
  /// Whether that is reached by reducing it, not its operands.
  bool isBestPlace = false;
  /// How its op would run; empty for the reduction itself.
  OpSharding sharding = {};
  /// The first of those reductions, and how many there are.
  RedistributeOp first = {};
  unsigned count = 0;
  /// What `seconds` would be if it were not reduced itself.
  double secondsEarlier = 0;
};
} // namespace

/// What reducing `pending` adds to the cost of giving `value` to its users.
static double priceReduction(Value value, Type pending, MovePlanner &planner) {
  RedistributeOp move = getOnlyMove(value);
  if (!move)
    return planner.seconds(value, pending, value.getType());
  return planner.seconds(value, pending, move.getType()) -
         planner.seconds(value, value.getType(), move.getType());
}

/// Takes the partial axes of `layout` off its dimensions. False if none has
/// any.
static bool undoScatter(Layout &layout) {
  SmallVector<DimSplit> scattered(layout.dims.begin(), layout.dims.end());
  for (DimSplit &split : layout.dims) {
    llvm::erase_if(split.axes, [&](unsigned axis) {
      return layout.partials[axis].has_value();
    });
    if (split.isWhole())
      split = {};
  }
  return !llvm::equal(scattered, layout.dims);
}

/// Whether `op` is a view or elementwise.
static bool isLight(Operation *op) {
  auto structured = dyn_cast<linalg::LinalgOp>(op);
  return structured ? structured.getNumReductionLoops() == 0
                    : isa_and_present<tensor::TensorDialect>(op->getDialect());
}

/// The way to run `op` on terms that takes over the most reductions.
static std::optional<Postponable>
findPostponable(Operation *op, const DenseMap<Value, Postponable> &known,
                MovePlanner &planner, Shapes &shapes) {
  std::optional<ShardingRule> rule;
  if (op->getNumResults() == 1 && !isPinned(op) &&
      llvm::any_of(op->getOperands(),
                   [&](Value v) { return known.contains(v); }))
    rule = getShardingRule(op, shapes);
  if (!rule)
    return std::nullopt;

  Value result = op->getResult(0);
  MeshAttr mesh = getLayoutAttr(result.getType()).getMesh();
  std::optional<Postponable> best;
  auto consider = [&](const OpSharding &sharding, Type hint) {
    if (sharding.results.front() != hint)
      return;
    Postponable option = {sharding.results.front(), 0, false, sharding};
    for (auto [operand, type] :
         llvm::zip_equal(rule->operands, sharding.operands)) {
      Value value = operand.use->get();
      auto source = known.find(value);
      if (source != known.end() && source->second.pending == type) {
        option.seconds += source->second.seconds;
        option.first = option.first ? option.first : source->second.first;
        option.count += source->second.count;
      } else if (operand.isRead && !isLocalMove(value.getType(), type)) {
        return;
      }
    }
    if (option.seconds > (best ? best->seconds : 0))
      best = option;
  };
  for (Value operand : op->getOperands()) {
    auto source = known.find(operand);
    Layout layout = getLayout(result.getType());
    if (source == known.end() || layout.isPartial())
      continue;
    layout.partials = getLayout(source->second.pending).partials;
    // After a reduce-scatter, terms are larger than pieces, and so is the work.
    if (undoScatter(layout) && !isLight(op))
      continue;
    Type hint = getPlacedType(result.getType(), mesh, layout);
    forEachSharding(op, *rule, hint, [&](const OpSharding &sharding) {
      consider(sharding, hint);
    });
  }
  if (best) {
    double here = priceReduction(result, best->pending, planner);
    best->isBestPlace = here < best->seconds * 0.999;
    best->secondsEarlier = best->seconds;
    best->seconds = std::min(best->seconds, here);
  }
  return best;
}

/// Reductions that flow through linear ops into one value form a tree. This
/// finds the cheapest places to cut it, from the leaves up, and then rewrites
/// from the roots down.
static void postponeReductions(Block &body, MovePlanner &planner,
                               Shapes &shapes) {
  DenseMap<Value, Postponable> known;
  SmallVector<std::pair<Operation *, Postponable>> candidates;
  for (Operation &op : body) {
    std::optional<Postponable> found;
    if (auto move = dyn_cast<RedistributeOp>(op)) {
      RankedTensorType from = move.getInput().getType();
      if (isReduction(move))
        found = {from,  planner.seconds(move, from, move.getType()),
                 false, {},
                 move,  1};
    } else {
      found = findPostponable(&op, known, planner, shapes);
      if (found)
        candidates.emplace_back(&op, *found);
    }
    if (found && op.getResult(0).hasOneUse())
      known[op.getResult(0)] = *found;
  }

  DenseSet<Value> wantedAsTerms;
  for (auto &[op, option] : llvm::reverse(candidates)) {
    std::optional<ShardingRule> rule = getShardingRule(op, shapes);
    if (!rule ||
        (!option.isBestPlace && !wantedAsTerms.contains(op->getResult(0))))
      continue;
    for (auto [operand, type] :
         llvm::zip_equal(rule->operands, option.sharding.operands))
      if (known.lookup(operand.use->get()).pending == type)
        wantedAsTerms.insert(operand.use->get());
    std::string reason = option.first.getReason().value_or("a reduction").str();
    if (option.count > 1)
      reason += ", merged with " + std::to_string(option.count - 1) + " more";
    for (RedistributeOp reduction :
         reshard(op, *rule, option.sharding, shapes)) {
      reduction.setReason(reason);
      reduction->setLoc(option.first.getLoc());
      if (option.isBestPlace && isExplained(op))
        reduction->setLoc(withChoice(
            reduction.getLoc(),
            {option.count > 1 ? "reduce each term of the last sum"
                              : "reduce earlier, where there is more data",
             option.seconds, option.secondsEarlier,
             reduction.getInput().getType(), reduction.getType()}));
    }
  }
}

//===----------------------------------------------------------------------===//
// Sharing moves
//===----------------------------------------------------------------------===//

/// A way for `op` to give `type` that takes no new collective. Each operand is
/// sliced, or reduced as another user needs it anyway, or comes in such a way
/// from at most `opsLeft` more ops.
static std::optional<OpSharding> findFreeSharding(Operation *op,
                                                  const ShardingRule &rule,
                                                  Type type, Shapes &shapes,
                                                  unsigned opsLeft) {
  auto comesFree = [&](const ShardingRule::Operand &operand, Type wanted) {
    Value value = operand.use->get();
    if (!operand.isRead || isLocalMove(value.getType(), wanted))
      return true;
    if (!getLayout(value.getType()).isPartial())
      return false;
    if (!value.hasOneUse())
      return llvm::any_of(value.getUsers(), [&](Operation *user) {
        return isa<RedistributeOp>(user) &&
               isLocalMove(user->getResultTypes().front(), wanted);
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

/// A reduction of `f(x)`, where `f` is linear and `x` is reduced for another
/// user, becomes `f` of that.
static void hoistReduction(Operation *op, Shapes &shapes) {
  RedistributeOp move =
      op->getNumResults() == 1 ? getOnlyMove(op->getResult(0)) : nullptr;
  if (!move || !getLayout(move.getInput().getType()).isPartial() ||
      isLocalMove(move.getInput().getType(), move.getType()))
    return;
  std::optional<ShardingRule> rule = getShardingRule(op, shapes);
  if (!rule)
    return;
  if (std::optional<OpSharding> sharding =
          findFreeSharding(op, *rule, move.getType(), shapes, /*opsLeft=*/3))
    reshard(op, *rule, *sharding, shapes);
}

/// Where one move of `value` gives what another needs, or more, the other takes
/// it from there.
static void shareMoves(Value value) {
  SmallVector<RedistributeOp> moves;
  for (Operation *user : value.getUsers())
    if (auto move = dyn_cast<RedistributeOp>(user))
      moves.push_back(move);
  llvm::sort(moves, [](Operation *lhs, Operation *rhs) {
    return lhs->isBeforeInBlock(rhs);
  });
  for (RedistributeOp move : llvm::reverse(moves)) {
    bool isFree = isLocalMove(value.getType(), move.getType());
    auto *source = llvm::find_if(moves, [&](RedistributeOp other) {
      return other != move && other.getInput() == value &&
             (isFree ? other.getType() == move.getType()
                     : isLocalMove(other.getType(), move.getType()));
    });
    if (source == moves.end())
      continue;
    if (move->isBeforeInBlock(*source))
      (*source)->moveBefore(move);
    move.getInputMutable().assign(*source);
  }
}

/// Propagation reduces results, such as gradients, at the return. Where they
/// are computed, their terms need not be kept, and later work can hide it.
static void reduceResultsAtOnce(Block &body) {
  for (Value result : llvm::reverse(body.getTerminator()->getOperands()))
    if (auto move = result.getDefiningOp<RedistributeOp>();
        move && isReduction(move))
      if (Operation *source = move.getInput().getDefiningOp())
        move->moveAfter(source);
}

namespace {
struct SimplifyPass : dtensor::impl::SimplifyPassBase<SimplifyPass> {
  using Base::Base;

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!isGlobalGraph(function))
      return;
    Shapes shapes(function);
    if (failed(verifyPlaced(function, shapes)))
      return signalPassFailure();
    FailureOr<MovePlanner> planner = MovePlanner::create(function, shapes);
    if (failed(planner))
      return signalPassFailure();

    Block &body = function.front();
    foldMoves(body, shapes);
    if (postpone) {
      if (widen)
        widenSums(body, shapes);
      postponeReductions(body, *planner, shapes);
      foldMoves(body, shapes);
    }
    for (Operation *op :
         llvm::to_vector(llvm::make_pointer_range(llvm::reverse(body)))) {
      if (share)
        hoistReduction(op, shapes);
      if (hoist)
        hoistSlices(op, shapes);
    }
    foldMoves(body, shapes);
    if (share) {
      llvm::for_each(body.getArguments(), shareMoves);
      for (Operation *op : llvm::to_vector(llvm::make_pointer_range(body)))
        llvm::for_each(op->getResults(), shareMoves);
      foldMoves(body, shapes);
    }
    reduceResultsAtOnce(body);
  }
};
} // namespace
