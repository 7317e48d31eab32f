//===- PostponeReductions.cpp - Reducing later, and less ------------------===//

#include "Optimize/PostponeReductions.h"

#include "Graph.h"
#include "Rules/FiniteFactors.h"
#include "Rules/Rules.h"
#include "dtensor/Dialect/Utils/Remarks.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::dtensor;

namespace {
/// A value that is computed from reduced values, and that could be computed as
/// a partial value instead.
struct Postponable {
  /// The value's type if it were partial.
  RankedTensorType pending;
  /// The lowest cost in reductions of getting this value fully reduced.
  double seconds = 0;
  /// Whether that lowest cost comes from reducing this value and not its
  /// operands.
  bool isBestPlace = false;
  /// The sharding with which the defining op gives `pending`. Empty if that op
  /// is the reduction itself.
  OpSharding sharding = {};
  /// The first reduction that the value depends on, and how many it depends on.
  RedistributeOp first = {};
  unsigned count = 0;
  /// The cost of reducing the op's operands instead of this value, for remarks.
  double secondsEarlier = 0;
};
} // namespace

/// The extra cost of serving the users of `value` if it had the partial type
/// `pending`.
static double priceReduction(Value value, Type pending,
                             ReshardPlanner &planner) {
  RedistributeOp redistribute = getOnlyRedistribute(value);
  if (!redistribute)
    return planner.seconds(value, pending, value.getType());
  return planner.seconds(value, pending, redistribute.getType()) -
         planner.seconds(value, value.getType(), redistribute.getType());
}

/// Undoes a reduce-scatter: removes each partial axis of `layout` from the
/// dimension that it also splits. Returns whether any axis was removed.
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

/// Finds the sharding of `op` with a partial result that absorbs the most
/// costly reductions of its operands.
static std::optional<Postponable>
findPostponable(Operation *op, const DenseMap<Value, Postponable> &known,
                ReshardPlanner &planner, Shapes &shapes) {
  std::optional<ShardingRule> rule;
  auto sources = llvm::filter_to_vector(
      getInputs(op), [&](Value input) { return known.contains(input); });
  if (op->getNumResults() == 1 && !isPinned(op) && !sources.empty())
    rule = getShardingRule(op, shapes);
  if (!rule)
    return std::nullopt;

  Value result = op->getResult(0);
  MeshAttr mesh = getLayoutAttr(result.getType()).getMesh();
  bool trustsFactors = llvm::all_of(sources, [&](Value source) {
    return known.at(source).first->hasAttr(forGradientAttrName);
  });
  std::optional<Postponable> best;
  auto consider = [&](const OpSharding &sharding, Type hint) {
    if (sharding.results.front() != hint ||
        mayChangeInfinities(op, *rule, sharding, trustsFactors))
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
      } else if (operand.isRead && !isLocalReshard(value.getType(), type)) {
        return;
      }
    }
    if (option.seconds > (best ? best->seconds : 0))
      best = option;
  };
  for (Value source : sources) {
    Layout layout = getLayout(result.getType());
    if (layout.isPartial())
      continue;
    layout.partials = getLayout(known.at(source).pending).partials;
    // Postponing a reduce-scatter makes the op work on the whole tensor and not
    // on a shard, which pays only for a cheap op.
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

void dtensor::postponeReductions(Block &body, ReshardPlanner &planner,
                                 Shapes &shapes) {
  DenseMap<Value, Postponable> known;
  SmallVector<std::pair<Operation *, Postponable>> candidates;
  for (Operation &op : body) {
    std::optional<Postponable> found;
    if (auto redistribute = dyn_cast<RedistributeOp>(op)) {
      RankedTensorType from = redistribute.getInput().getType();
      if (isReduction(redistribute))
        found = {from,
                 planner.seconds(redistribute, from, redistribute.getType()),
                 false,
                 {},
                 redistribute,
                 1};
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
      if (option.isBestPlace && areRemarksEnabled(op))
        reduction->setLoc(withChoice(
            reduction.getLoc(),
            {option.count > 1 ? "reduce each term of the last sum"
                              : "reduce earlier, where there is more data",
             option.seconds, option.secondsEarlier,
             reduction.getInput().getType(), reduction.getType()}));
    }
  }
}
